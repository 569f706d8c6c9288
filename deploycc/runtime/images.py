"""Find and read images. Everything past here is an [H, W, 3] uint8 RGB array."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from deploycc.bundle.manifest import Manifest, Preprocess, Resampler, Size
from deploycc.errors import InputError, first_line
from deploycc.files import StrPath

ImageLike = StrPath | Image.Image | NDArray[np.uint8]
_SUFFIXES = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"})
OVERLAY_SUFFIX = ".overlay.png"


class Frame(NamedTuple):
    """An image, the size that it is resized to, and the canvas that it is then padded to."""

    pixels: NDArray[np.uint8]
    size: Size
    canvas: Size
    resampler: Resampler = "torch"

    @classmethod
    def of(cls, pixels: NDArray[np.uint8], preprocess: Preprocess) -> Self:
        size = preprocess.resized((pixels.shape[0], pixels.shape[1]))
        return cls(pixels, size, preprocess.canvas(size), preprocess.resampler)

    @property
    def source(self) -> Size:
        return self.pixels.shape[0], self.pixels.shape[1]


def find_images(paths: StrPath | Iterable[StrPath]) -> dict[str, Path]:
    """Image files by a name of their own: the path below the given folder, or the whole path if two clash."""
    found: list[tuple[str, Path]] = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if path.is_dir():
            inside = [
                (name.as_posix(), path / name)
                for name in sorted(file.relative_to(path) for file in path.rglob("*") if not file.is_dir())
                if name.suffix.lower() in _SUFFIXES
                and not name.name.endswith(OVERLAY_SUFFIX)
                and not any(part.startswith(".") for part in name.parts)
            ]
            if not inside:
                raise InputError(f"{path} holds no images. Give a folder with {', '.join(sorted(_SUFFIXES))} files.")
            found += inside
        elif path.exists():
            found.append((path.name, path))
        else:
            raise InputError(f"{path} does not exist. Check the path.")
    if not found:
        raise InputError("No images were given. Give a file or a folder.")
    uses = Counter(name for name, _ in found)
    return {name if uses[name] == 1 else str(path): path for name, path in found}


def read_frame(image: ImageLike, manifest: Manifest) -> Frame:
    name = str(image) if isinstance(image, str | os.PathLike) else "The image"
    frame = Frame.of(_read_pixels(image, name, manifest.limits.max_pixels), manifest.preprocess)
    (height, width), size, canvas, least = frame.source, frame.size, frame.canvas, manifest.limits.min_canvas
    if canvas[0] < least[0] or canvas[1] < least[1]:
        raise InputError(
            f"{name} is too thin: {width} x {height} is resized to {size[1]} x {size[0]}, and the bundle's least "
            f"canvas is {least[1]} x {least[0]}. Cut it into pieces."
        )
    return frame


def _read_pixels(image: Any, name: str, max_pixels: int) -> NDArray[np.uint8]:
    def check_size(width: int, height: int) -> None:
        if not 0 < width * height <= max_pixels:
            raise InputError(
                f"{name} has {width} x {height} pixels, and the bundle takes 1 to {max_pixels:,}. Scale it down."
            )

    def decode(picture: Image.Image) -> NDArray[np.uint8]:
        check_size(*picture.size)  # Before any pixel is decoded.
        picture = ImageOps.exif_transpose(picture)
        if picture.mode.startswith("I;16"):  # Pillow would clip these to 255 rather than scale them.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        elif picture.mode in ("I", "F"):
            raise InputError(f"{name} has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
        return np.asarray(picture if picture.mode == "RGB" else picture.convert("RGB"))

    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
            raise InputError(f"An image array must be [H, W, 3] uint8 RGB, but is {list(image.shape)} {image.dtype}.")
        check_size(image.shape[1], image.shape[0])
        return np.ascontiguousarray(image)
    if not isinstance(image, Image.Image | str | os.PathLike):
        raise InputError(f"An image must be a path, a PIL image or a NumPy array, not a {type(image).__name__}.")
    try:
        if isinstance(image, Image.Image):
            return decode(image)
        with Image.open(image) as picture:
            return decode(picture)
    except Image.DecompressionBombError:
        raise InputError(f"{name} has more pixels than the bundle's limit of {max_pixels:,}. Scale it down.") from None
    except (OSError, SyntaxError, ValueError) as error:
        cause = "it is not in a known format" if isinstance(error, UnidentifiedImageError) else first_line(error)
        raise InputError(f"{name} cannot be read as an image: {cause}. Replace or remove it.") from None
