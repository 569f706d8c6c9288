"""Resize an image and place it at the top left of the engine's canvas.

The runtime does this before the engine, because plugins cannot take uint8. OpenCV's and Pillow's resamplers round to
whole grey levels.
"""

from collections.abc import Iterator
from typing import get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from deploycc.bundle.manifest import Resampler
from deploycc.plans.builder import PlanBuilder, Size, ceil_div
from deploycc.plans.schema import Plan

# Resizing an axis: the two source pixels of each target pixel, and the second one's weight.
Taps = tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float32]]
_BAND = 1 << 16  # Floats that are worked on at once, so that they stay in the cache.


def taps_around(position: NDArray[np.float32], source: int) -> Taps:
    near = np.minimum(position.astype(np.intp), source - 1)
    return near, np.minimum(near + 1, source - 1), position - near.astype(np.float32)


def bilinear_taps(at: NDArray[np.integer], source: int, target: int) -> Taps:
    """For the target pixels `at`, with half-pixel centres."""
    scale = float(np.float32(source) / np.float32(target))
    return taps_around(np.maximum((at + 0.5) * scale - 0.5, 0).astype(np.float32), source)  # As PyTorch rounds.


def corner_positions(source: int, target: int) -> NDArray[np.float32]:
    """Where each target pixel lies in the source, with the first and the last pixels aligned."""
    return np.arange(target, dtype=np.float32) * (np.float32(source - 1) / np.float32(max(target - 1, 1)))


def blend(values: NDArray[np.generic], taps: Taps, axis: int) -> NDArray[np.float32]:
    """Resize one axis of [H, W] `values`."""
    weight = taps[2] if axis else taps[2][:, None]
    result = np.multiply(values.take(taps[0], axis), 1 - weight)
    result += np.multiply(values.take(taps[1], axis), weight)
    return result


def bands(height: int, width: int) -> Iterator[slice]:
    step = max(_BAND // max(width, 1), 1)
    return (slice(start, min(start + step, height)) for start in range(0, height, step))


def _bands(down: Taps, width: int) -> Iterator[tuple[slice, Taps]]:
    for rows in bands(len(down[0]), width):
        yield rows, (down[0][rows], down[1][rows], down[2][rows])


def blend_above(
    values: NDArray[np.float32], down: Taps, threshold: float, passes: np.ufunc = np.greater
) -> NDArray[np.bool_]:
    """`passes(blend(values, down, 0), threshold)`, without the floats of a large result."""
    out = np.empty((len(down[0]), values.shape[1]), np.bool_)
    for rows, taps in _bands(down, values.shape[1]):
        passes(blend(values, taps, 0), threshold, out=out[rows])
    return out


def resize_pad(
    image: NDArray[np.uint8], size: tuple[int, int], canvas: tuple[int, int], resampler: Resampler = "torch"
) -> NDArray[np.float32]:
    """[H, W, 3] -> [3, *canvas], zero outside `size`."""
    out = np.zeros((3, *canvas), np.float32)
    if resampler == "opencv":
        import cv2

        out[:, : size[0], : size[1]] = cv2.resize(image, size[::-1], interpolation=cv2.INTER_LINEAR).transpose(2, 0, 1)
        return out
    if resampler == "pillow":
        resized = Image.fromarray(image)
        for height in (len(image), size[0]):  # Across first. Left to itself, Pillow's order depends on its version.
            resized = resized.resize((size[1], height), Image.Resampling.BILINEAR)
        out[:, : size[0], : size[1]] = np.asarray(resized).transpose(2, 0, 1)
        return out
    down, across = (
        bilinear_taps(np.arange(target), source, target)
        if resampler == "torch"
        else taps_around(corner_positions(source, target), source)
        for source, target in zip(image.shape, size, strict=False)
    )
    # Columns of the interleaved bytes, plane after plane. Only rows that are read are widened to floats.
    near, far = ((3 * at + np.arange(3)[:, None]).ravel() for at in across[:2])
    planar, flat = (near, far, np.tile(across[2], 3)), image.reshape(len(image), -1)
    for part, (above, below, weight) in _bands(down, len(near)):
        rows, (top, bottom) = np.unique(np.stack([above, below]), return_inverse=True)
        band = blend(blend(flat[rows], planar, 1), (top, bottom, weight), 0)
        out[:, part, : size[1]] = band.reshape(len(band), 3, -1).transpose(1, 0, 2)
    return out


def resize_parameters(image: NDArray[np.uint8], size: tuple[int, int], canvas: tuple[int, int]) -> dict[str, int]:
    """The parameters of `resize_plan` for an RGB image."""
    return {
        "source_width": image.shape[1],
        "bgr": 0,
        "height": size[0],
        "width": size[1],
        "canvas_height": canvas[0],
        "canvas_width": canvas[1],
    }


def resize_plan(resampler: Resampler = "torch") -> Plan:
    """pixels [rows, bytes a row] -> one image's part of the engine's `images`, `image_sizes` and `source_sizes`."""
    plan = PlanBuilder("ResizePad")
    canvas_height, canvas_width = Size("canvas_height"), Size("canvas_width")
    pixels = plan.input("uint8", (None, None), aligned=False, name="pixels")
    canvas = plan.output("float32", (3, canvas_height, canvas_width), aligned=False, name="images")
    image_size = plan.output("int32", (2,), aligned=False, name="image_sizes")
    source_size = plan.output("int32", (2,), aligned=False, name="source_sizes")
    plan.variant()
    plan.launch(
        "deploycc.kernels.resize:resize_pad",
        (ceil_div(canvas_width, 512), canvas_height),
        pixels=pixels,
        source_height=pixels.shape[0],
        source_width=Size("source_width"),
        row_bytes=pixels.shape[1],
        bgr=Size("bgr"),
        height=Size("height"),
        width=Size("width"),
        canvas_height=canvas_height,
        canvas_width=canvas_width,
        canvas=canvas,
        image_size=image_size,
        source_size=source_size,
        RESAMPLER=get_args(Resampler).index(resampler),
        BLOCK=512,
    )
    return plan.finish()
