"""The step before an engine: resize an image onto the canvas, as its source framework does."""

import triton
import triton.language as tl

from deploycc.kernels.sampling import bilinear_taps, blend, corner_position, taps_around

TORCH, OPENCV, CORNERS = map(tl.constexpr, range(3))


@triton.jit
def _opencv_taps(at: tl.tensor, source: tl.tensor, target: tl.tensor, ACROSS: tl.constexpr) -> tl.tuple:
    """The two pixels, and their weights in 2048ths. Past a border, OpenCV blends a row with itself but not a column."""
    scale = 1 / (tl.cast(target, tl.float64) / tl.cast(source, tl.float64))
    position = ((at.to(tl.float64) + 0.5) * scale - 0.5).to(tl.float32)
    near = tl.floor(position).to(tl.int32)
    share = position - near.to(tl.float32)
    if ACROSS:
        share = tl.where((near < 0) | (near >= source - 1), 0.0, share)
    TO_EVEN: tl.constexpr = 12582912.0  # Adding 1.5 x 2^23 rounds to a whole number, halves to even.
    weights = ((1 - share) * 2048 + TO_EVEN - TO_EVEN).to(tl.int32), (share * 2048 + TO_EVEN - TO_EVEN).to(tl.int32)
    return tl.minimum(tl.maximum(near, 0), source - 1), tl.minimum(near + 1, source - 1), weights


@triton.jit
def _taps(
    at: tl.tensor, source: tl.tensor, target: tl.tensor, RESAMPLER: tl.constexpr, ACROSS: tl.constexpr
) -> tl.tuple:
    if RESAMPLER == OPENCV:
        taps = _opencv_taps(at, source, target, ACROSS)
    elif RESAMPLER == CORNERS:
        taps = taps_around(corner_position(at, source, target), source)
    else:
        taps = bilinear_taps(at, source, target)
    return taps


@triton.jit
def _opencv_row(a: tl.tensor, b: tl.tensor, across: tl.tuple, down: tl.tensor) -> tl.tensor:
    """One row's share of a pixel, in quarters of a grey level."""
    return ((a.to(tl.int32) * across[0] + b.to(tl.int32) * across[1]) >> 4) * down >> 16


@triton.jit
def resize_pad(
    pixels: tl.tensor,  # [source_height, row_bytes] uint8, three bytes a pixel
    source_height: tl.tensor,
    source_width: tl.tensor,
    row_bytes: tl.tensor,
    bgr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    canvas_height: tl.tensor,
    canvas_width: tl.tensor,
    canvas: tl.tensor,  # [3, canvas_height, canvas_width] RGB, zero outside height x width
    image_size: tl.tensor,  # [2]
    source_size: tl.tensor,  # [2]
    RESAMPLER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    x, y = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    top, bottom, down = _taps(y, source_height, height, RESAMPLER, False)
    left, right, across = _taps(x, source_width, width, RESAMPLER, True)
    inside = (x < width) & (y < height)
    for channel in tl.static_range(3):
        plane = pixels + tl.where(bgr > 0, 2 - channel, channel)
        upper, lower = plane + top.to(tl.int64) * row_bytes, plane + bottom.to(tl.int64) * row_bytes
        a, b = tl.load(upper + 3 * left, inside, 0), tl.load(upper + 3 * right, inside, 0)
        c, d = tl.load(lower + 3 * left, inside, 0), tl.load(lower + 3 * right, inside, 0)
        if RESAMPLER == OPENCV:
            value = ((_opencv_row(a, b, across, down[0]) + _opencv_row(c, d, across, down[1]) + 2) >> 2).to(tl.float32)
        else:
            value = blend(blend(a, b, across), blend(c, d, across), down)
        tl.store(canvas + (channel * canvas_height + y) * canvas_width + x, value, x < canvas_width)
    if (tl.program_id(0) == 0) & (y == 0):
        tl.store(image_size, height)
        tl.store(image_size + 1, width)
        tl.store(source_size, source_height)
        tl.store(source_size + 1, source_width)
