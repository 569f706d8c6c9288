"""Samples, each the inputs of one run: from .npz and .npy files, photos, arrays, or a seed."""

import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from deploycc import builtin
from deploycc.bundle.manifest import MAX_PIXELS, TensorManifest
from deploycc.bundle.signature import Axis, Input, Photos
from deploycc.data.images import find_images, read_pixels
from deploycc.data.inputs import Arrays
from deploycc.errors import InputError, first_line
from deploycc.files import StrPath, replacing
from deploycc.tensors.options import NORMALIZE_CHOICES, as_array

Sample = Any  # A file, a PIL image, arrays by name, or the array of a model with one input.
Samples = StrPath | Iterable[Sample]

NO_NORMALIZATION = (
    "Nothing says how this model wants a photo's pixels, and a guess could be silently wrong. "
    f"Export or compile it with --normalize ({NORMALIZE_CHOICES}), or give .npz samples."
)
_SUFFIXES = (".npy", ".npz")


def find_samples(given: Samples) -> dict[str, Sample]:
    """Each by a name of its own. A folder gives its .npz and .npy files, or if it has none its photos."""
    single = isinstance(given, str | os.PathLike | Mapping | Image.Image) or hasattr(given, "shape")
    found: dict[str, Sample] = {}
    for number, item in enumerate([given] if single else given, 1):  # type: ignore[arg-type]
        if not isinstance(item, str | os.PathLike):
            found[f"sample {number}"] = item
            continue
        inside = (file.relative_to(item) for file in Path(item).rglob("*") if file.suffix.lower() in _SUFFIXES)
        files = [Path(item, name) for name in sorted(inside) if not any(part.startswith(".") for part in name.parts)]
        found |= {str(file): file for file in files or find_images(item).values()}
    if not found:
        raise InputError("No samples were given. Give .npz files, photos, or a folder of either.")
    return found


def read_sample(sample: Sample, manifest: TensorManifest) -> Arrays:
    """The model's inputs, checked against its ranges and in its types."""
    if is_photo(sample):
        if manifest.photos is None:
            raise InputError(NO_NORMALIZATION)
        ((name, spec),) = manifest.inputs.items()
        return {name: _photo(sample, spec, manifest.photos)}
    if not isinstance(sample, str | os.PathLike):
        return _checked(sample, manifest.inputs)
    try:
        return _checked(_load(sample), manifest.inputs)
    except InputError as error:
        raise InputError(f"{sample}: {error}") from None


def is_photo(sample: Sample) -> bool:
    if isinstance(sample, str | os.PathLike):
        return Path(sample).suffix.lower() not in _SUFFIXES
    return isinstance(sample, Image.Image)


def write_arrays(path: StrPath, arrays: Arrays) -> None:
    """As `np.savez`, which cannot take every name."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values)


def _load(path: StrPath) -> Any:
    try:
        with Path(path).open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"It cannot be read as arrays ({first_line(error)}). Write it with numpy.savez.") from None


def _checked(given: Any, inputs: Mapping[str, Input]) -> Arrays:
    if not isinstance(given, Mapping):
        given = {next(iter(inputs)): given}
    if given.keys() != inputs.keys():
        raise InputError(
            f"The model takes {', '.join(inputs)}, and was given {', '.join(map(str, given)) or 'nothing'}."
        )
    arrays: Arrays = {}
    shared: dict[str, tuple[str, int]] = {}
    for name, spec in inputs.items():
        values = as_array(given[name])
        # Integers never become floats: they may be pixels that nobody has normalised.
        kinds = {"float32": "f", "bool": "b"}.get(spec.dtype, "biu")
        if (
            values.dtype.kind not in kinds
            or values.ndim != len(spec.axes)
            or not all(map(Axis.holds, spec.axes, values.shape))
        ):
            raise InputError(
                f"{name} is {list(values.shape)} {values.dtype}, and the bundle takes {spec}. "
                "Change it, or export again with another --input."
            )
        arrays[name] = np.asarray(values, spec.dtype, order="C")
        if kinds == "biu" and not np.array_equal(arrays[name], values):
            raise InputError(f"{name} has values that {spec.dtype} cannot hold. Export again with a wider type.")
        for at, (axis, size) in enumerate(zip(spec.axes, values.shape, strict=True)):
            if axis.symbol and (other := shared.setdefault(axis.symbol, (f"axis {at} of {name}", size)))[1] != size:
                raise InputError(f"Axis {at} of {name} is {size}, and {other[0]} is {other[1]}. They must be equal.")
    return arrays


def _photo(image: Any, spec: Input, photos: Photos, shape: tuple[int, ...] | None = None) -> NDArray[Any]:
    """As large as the ranges allow with its proportions kept. What then does not fit is cut off on both sides."""
    pixels = read_pixels(image, "The image" if isinstance(image, Image.Image) else str(image), MAX_PIXELS)
    where = slice(1, 3) if photos.channels_last else slice(2, 4)
    pairs = [*zip(spec.axes[where], pixels.shape, strict=False)]
    scale = min(axis.most / side for axis, side in pairs)
    height, width = (max(axis.least, round(side * scale / axis.step) * axis.step) for axis, side in pairs)
    if shape:
        height, width = shape[where]
    elif pairs[0][0].symbol and pairs[0][0].symbol == pairs[1][0].symbol:
        height = width = max(height, width)
    picture = ImageOps.fit(Image.fromarray(pixels), (width, height), Image.Resampling.BILINEAR)
    values = np.atleast_3d(np.asarray(picture.convert("L") if photos.channels == "L" else picture))
    values = values[..., ::-1] if photos.channels == "BGR" else values
    if spec.dtype == "float32":
        values = ((values / 255 - photos.mean) / photos.std).astype(np.float32)
    values = values if photos.channels_last else values.transpose(2, 0, 1)
    return np.repeat(values[None], spec.axes[0].least, 0)


def seeded_samples(inputs: Mapping[str, Input], photos: Photos | None, examples: Arrays | None) -> dict[str, Arrays]:
    """At the least, the usual and the largest shapes, and one step above the least, where odd and even swap."""
    titles = {0: "least", 3: "next to least", 1: "usual", 2: "largest"}
    shapes = {
        name: [*spec.shapes(), tuple(min(axis.least + axis.step, axis.most) for axis in spec.axes)]
        for name, spec in inputs.items()
    }
    distinct = {tuple(each[at] for each in shapes.values()): titles[at] for at in (3, 0, 2, 1)}
    return {
        f"the {title} shapes": _seeded(inputs, sizes, photos, examples or {}, seed)
        for seed, (sizes, title) in enumerate(sorted(distinct.items()))
    }


def usual_sample(inputs: Mapping[str, Input], photos: Photos | None, examples: Arrays | None = None) -> Arrays:
    return _seeded(inputs, [spec.shapes()[1] for spec in inputs.values()], photos, examples or {}, 0)


def _seeded(
    inputs: Mapping[str, Input], shapes: Iterable[tuple[int, ...]], photos: Photos | None, examples: Arrays, seed: int
) -> Arrays:
    """The values are the `examples`, or built-in pictures, or else in 0..1, which suits a mask or an index."""
    random, pictures, sample = np.random.default_rng(seed), sorted(builtin.IMAGES.iterdir()), {}
    for (name, spec), shape in zip(inputs.items(), shapes, strict=True):
        if name in examples:
            values = examples[name]
        elif photos:
            chosen = (pictures[(seed + row) % len(pictures)] for row in range(shape[0]))
            values = np.stack([_photo(picture, spec, photos, shape)[0] for picture in chosen])
        elif spec.dtype == "float32":
            values = random.random(shape, np.float32)
        else:
            values = random.integers(0, 256 if spec.dtype == "uint8" else 2, shape)
        sample[name] = np.asarray(values, spec.dtype)
    return sample
