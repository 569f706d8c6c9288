"""Read what the user says about a model's inputs: their shapes, and how a photo becomes one."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from deploycc.bundle.signature import Axis, DType, Input, Photos
from deploycc.errors import InputError, invalid_fields

# By name: text such as "1..8,3,224,224:float32", a tuple of sizes and ranges, or an example tensor.
Inputs = Mapping[str, Any]
Normalize = str | tuple[Sequence[float], Sequence[float]]

_EXAMPLE = "--input pixels=1..8,3,224,224"
_AXIS = re.compile(r"(\d{1,9})(?:(?:\.\.(\d{1,9}))?\.\.(\d{1,9})(?:/(\d{1,9}))?)?")
_MOST_ELEMENTS = 2**31 - 1  # TensorRT's limit for one tensor.
_NORMALIZATIONS = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "0..1": ((0.0,), (1.0,)),
    "-1..1": ((0.5,), (0.5,)),
    "0..255": ((0.0,), (1 / 255,)),
}
NORMALIZE_CHOICES = f"{', '.join(_NORMALIZATIONS)}, or MEAN/STD for pixels in 0..1, such as 0.5,0.4,0.4/0.2,0.2,0.2"


def as_array(value: Any) -> NDArray[Any]:
    """A NumPy array, or a PyTorch tensor from any device."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def examples_in(inputs: Inputs) -> dict[str, NDArray[Any]]:
    return {name: as_array(value) for name, value in inputs.items() if hasattr(value, "shape")}


def parse_input(name: str, given: Any, dtype: str = "float32") -> Input:
    """`dtype` holds unless `given` has its own."""
    if hasattr(given, "shape"):
        sizes, dtype = [*given.shape], str(given.dtype).removeprefix("torch.").replace("float64", "float32")
    elif isinstance(given, list | tuple):
        sizes = ["..".join(map(str, size)) if isinstance(size, list | tuple) else size for size in given]
    else:
        shape, _, own = str(given).replace(" ", "").partition(":")
        sizes, dtype = re.split("[,x]", shape.replace("-", "..")) if shape else [], own or dtype
    try:
        axes = tuple(_axis(str(size), first=at == 0) for at, size in enumerate(sizes))
    except ValueError as error:
        cause = invalid_fields(error) if isinstance(error, ValidationError) else error
        raise InputError(
            f"The shape of the input {name} cannot be used ({cause}). Give each axis as SIZE, LEAST..MOST or "
            f"LEAST..USUAL..MOST, with /STEP after a range if sizes must be multiples: {_EXAMPLE}."
        ) from None
    if dtype not in get_args(DType):
        raise InputError(f"The input {name} has the type {dtype}. Give it one of {', '.join(get_args(DType))}.")
    if np.prod([axis.most for axis in axes], dtype=float) > _MOST_ELEMENTS:
        raise InputError(f"The input {name} could have over {_MOST_ELEMENTS:,} elements. Narrow its ranges.")
    return Input.model_validate({"dtype": dtype, "axes": axes})


def _axis(text: str, *, first: bool) -> Axis:
    if not (found := _AXIS.fullmatch(text)):
        raise ValueError(f"{text!r} is not a size or a range")
    least, usual, most, step = found.groups()
    most = most or least
    # Tuned for latency: the smallest batch, and the largest of anything else.
    return Axis(least=int(least), usual=int(usual or (least if first else most)), most=int(most), step=int(step or 1))


def parse_photos(normalize: Normalize | None, bgr: bool, inputs: Mapping[str, Input]) -> Photos | None:
    if normalize is None:
        if bgr:
            raise InputError("--bgr is part of how a photo becomes the input. Give --normalize too.")
        return None
    (name, first), *others = inputs.items()
    fitting = [at for at in (1, 3) if len(first.axes) == 4 and str(first.axes[at]) in ("1", "3")]
    if others or not fitting or first.dtype not in ("float32", "uint8"):
        raise InputError(
            "--normalize is for a model whose only input is images, [B, C, H, W] or [B, H, W, C] with 1 or 3 channels. "
            f"This one takes {name} {first}{' and more' * bool(others)}. Leave it out, and give .npz samples."
        )
    count = first.axes[fitting[0]].least
    try:
        halves = (
            _NORMALIZATIONS.get(normalize) or [half.split(",") for half in normalize.split("/")]
            if isinstance(normalize, str)
            else normalize
        )
        mean, std = (np.broadcast_to(np.array(half, float), count) for half in halves)
        if not (np.abs(mean) <= 1).all() or not (std <= 2).all():
            raise ValueError
        photos = Photos(
            mean=tuple(mean),
            std=tuple(std),
            channels="L" if count == 1 else "BGR" if bgr else "RGB",
            channels_last=fitting[0] == 3,
        )
    except (ValueError, TypeError):
        raise InputError(
            f"--normalize {normalize} cannot be used for {count} channels. Give {NORMALIZE_CHOICES}. "
            "Divide values that are meant for 0..255 by 255."
        ) from None
    if first.dtype == "uint8" and normalize != "0..255":
        raise InputError(f"The input {name} holds bytes, so the only choice is --normalize 0..255.")
    return photos
