"""Find and read images. Everything past here is an [H, W, 3] uint8 RGB array."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from deploycc.bundle.manifest import MAX_PIXELS, Manifest, Preprocess, Resampler, Size
from deploycc.errors import InputError, first_line, printable
from deploycc.files import StrPath

ImageLike = StrPath | Image.Image | NDArray[np.uint8]
# Phones' HEIC is listed so that it is reported, where no plugin of Pillow's reads it, and not passed over.
SUFFIXES = tuple(f".{each}" for each in "avif bmp gif heic heif jfif jpeg jpg pgm png ppm tif tiff webp".split())  # noqa: SIM905
OVERLAY_SUFFIX = ".overlay.png"
_UPRIGHT = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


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
            inside = [(file.relative_to(path).as_posix(), file) for file in sorted(_images_in(path))]
            if not inside:
                raise InputError(f"{path} holds no images. Give a folder with {', '.join(SUFFIXES)} files.")
            found += inside
        elif path.exists():
            found.append((path.name, path))
        else:
            raise InputError(f"{path} does not exist. Check the path.")
    if not found:
        raise InputError("No images were given. Give a file or a folder.")
    uses = Counter(name for name, _ in found)
    named = {name if uses[name] == 1 else str(path): path for name, path in found}
    if len(set(named.values())) < len({path for _, path in found}):  # One's whole path is another's name.
        named = {str(path): path for _, path in found}
    # Names go into JSON, so bytes that are not UTF-8 are spelled out.
    return {os.fsencode(name).decode(errors="backslashreplace"): path for name, path in named.items()}


def _images_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links to folders are followed, unless they lead in a circle."""
    if (real := folder.resolve()) in above:
        return
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError as error:
        if folder.name == "lost+found":
            return
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}. Give folders that can be read.") from None
    for entry in entries:
        if entry.is_dir():
            yield from _images_in(entry, (*above, real))
        elif entry.suffix.lower() in SUFFIXES and not entry.name.endswith(OVERLAY_SUFFIX):
            yield entry


def contained(name: str) -> PurePath:
    """An image's name as a path that stays inside the folder which results are written to."""
    return PurePath(*("_" if part in ("/", "..") else part for part in PurePath(name).parts))


def open_picture(path: StrPath) -> Image.Image:
    """Whatever its suffix, but only in a format that the suffixes name: for some others, Pillow starts a program."""
    known = Image.registered_extensions()
    return Image.open(path, formats=[*dict.fromkeys(known[suffix] for suffix in SUFFIXES if suffix in known)])


def upright_size(path: Path) -> Size:
    height, width, _ = read_pixels(path, printable(path, keep=""), MAX_PIXELS).shape
    return height, width


def read_frame(image: ImageLike, manifest: Manifest) -> Frame:
    name = printable(image, keep="") if isinstance(image, str | os.PathLike) else "The image"
    frame = Frame.of(read_pixels(image, name, manifest.limits.max_pixels), manifest.preprocess)
    (height, width), size, canvas, least = frame.source, frame.size, frame.canvas, manifest.limits.min_canvas
    if canvas[0] < least[0] or canvas[1] < least[1]:
        raise InputError(
            f"{name} is too thin: {width} x {height} is resized to {size[1]} x {size[0]}, and the bundle's least "
            f"canvas is {least[1]} x {least[0]}. Cut it into pieces."
        )
    return frame


def read_pixels(image: Any, name: str, max_pixels: int) -> NDArray[np.uint8]:
    def check_size(width: int, height: int) -> None:
        if not 0 < width * height <= max_pixels:
            raise InputError(
                f"{name} has {width} x {height} pixels, and the bundle takes 1 to {max_pixels:,}. Scale it down."
            )

    def decode(picture: Image.Image) -> NDArray[np.uint8]:
        check_size(*picture.size)  # Before any pixel is decoded.
        picture.load()  # This turns a TIFF upright, and removes its orientation.
        deep = picture.mode.startswith("I;16") or (picture.mode, picture.format) == ("I", "PPM")
        # `ImageOps.exif_transpose` would copy every image, and fail on tags that it cannot write back.
        if (turn := _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            picture = picture.transpose(turn)
        if deep:  # Pillow would clip these to 255 rather than scale them.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        elif picture.mode in ("I", "F"):
            raise InputError(f"{name} has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
        elif picture.mode == "P":  # The way that never warns of transparency.
            picture = picture.convert("RGBA")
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
        with open_picture(image) as picture:
            return decode(picture)
    except Image.DecompressionBombError:
        raise InputError(f"{name} has more pixels than the bundle's limit of {max_pixels:,}. Scale it down.") from None
    except InputError:
        raise
    except UnidentifiedImageError:
        cure = "Save it as JPEG or PNG, or remove it."
        raise InputError(f"{name} cannot be read as an image: it is not in a known format. {cure}") from None
    except Exception as error:  # A damaged file fails anywhere in the decoders, with any type of error.
        raise InputError(f"{name} cannot be read as an image: {first_line(error)}. Replace or remove it.") from None
