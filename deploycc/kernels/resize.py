"""The step before an engine: resize an image onto the canvas, as its source framework does."""

import triton
import triton.language as tl

from deploycc.kernels.sampling import bilinear_taps, blend, corner_position, taps_around

TORCH, OPENCV, CORNERS, PILLOW = map(tl.constexpr, range(4))
_PILLOW_ONE = tl.constexpr(1 << 22)  # Its weights are in fixed point.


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
def _tent(pixel: tl.tensor, centre: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.maximum(1 - tl.abs((pixel.to(tl.float64) - centre + 0.5) * slope), 0.0)


@triton.jit
def _pillow_window(at: tl.tensor, source: tl.tensor, target: tl.tensor) -> tl.tuple:
    """A tent that widens when shrinking: its first pixel, the one after its last, its centre, slope and gain."""
    scale = tl.cast(source, tl.float64) / tl.cast(target, tl.float64)
    reach, centre = tl.maximum(scale, 1.0), (at.to(tl.float64) + 0.5) * scale
    first = tl.maximum((centre - reach + 0.5).to(tl.int32), 0)
    stop = tl.minimum((centre + reach + 0.5).to(tl.int32), source)
    slope, total, steps = 1 / reach, tl.zeros_like(centre), tl.max(stop - first)
    step = 0
    while step < steps:
        total += tl.where(first + step < stop, _tent(first + step, centre, slope), 0.0)
        step += 1
    return first, stop, centre, slope, _PILLOW_ONE / tl.where(total > 0, total, 1.0), steps


@triton.jit
def _pillow_weight(window: tl.tuple, pixel: tl.tensor) -> tl.tensor:
    return tl.where(pixel < window[1], (_tent(pixel, window[2], window[3]) * window[4] + 0.5).to(tl.int32), 0)


@triton.jit
def _pillow(planes: tl.tensor, row_bytes: tl.tensor, down: tl.tuple, across: tl.tuple, inside: tl.tensor) -> tl.tensor:
    """Pillow resizes across, rounds to whole grey levels, and then resizes down."""
    total = tl.full(inside.shape, _PILLOW_ONE // 2, tl.int32)
    row_step = 0
    while row_step < down[5]:
        y, row = down[0] + row_step, tl.full(inside.shape, _PILLOW_ONE // 2, tl.int32)
        column_step = 0
        while column_step < across[5]:
            x = across[0] + column_step
            value = tl.load(planes + y.to(tl.int64) * row_bytes + 3 * x, inside & (x < across[1]) & (y < down[1]), 0)
            row += value.to(tl.int32) * _pillow_weight(across, x)
            column_step += 1
        total += tl.minimum(row >> 22, 255) * _pillow_weight(down, y)
        row_step += 1
    return tl.minimum(total >> 22, 255).to(tl.float32)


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
    inside = (x < width) & (y < height)
    if RESAMPLER == PILLOW:
        channels = tl.arange(0, 4)[:, None]
        rows = _pillow_window(y + tl.zeros((1, 1), tl.int32), source_height, height)
        columns = _pillow_window(x[None, :], source_width, width)
        planes = pixels + tl.where(bgr > 0, 2 - channels, channels)
        values = _pillow(planes, row_bytes, rows, columns, inside[None, :] & (channels < 3))
        places = (channels * canvas_height + y) * canvas_width + x[None, :]
        tl.store(canvas + places, values, (x < canvas_width)[None, :] & (channels < 3))
    else:
        top, bottom, down = _taps(y, source_height, height, RESAMPLER, False)
        left, right, across = _taps(x, source_width, width, RESAMPLER, True)
        for channel in tl.static_range(3):
            plane = pixels + tl.where(bgr > 0, 2 - channel, channel)
            upper, lower = plane + top.to(tl.int64) * row_bytes, plane + bottom.to(tl.int64) * row_bytes
            a, b = tl.load(upper + 3 * left, inside, 0), tl.load(upper + 3 * right, inside, 0)
            c, d = tl.load(lower + 3 * left, inside, 0), tl.load(lower + 3 * right, inside, 0)
            if RESAMPLER == OPENCV:
                quarters = _opencv_row(a, b, across, down[0]) + _opencv_row(c, d, across, down[1])
                value = ((quarters + 2) >> 2).to(tl.float32)
            else:
                value = blend(blend(a, b, across), blend(c, d, across), down)
            tl.store(canvas + (channel * canvas_height + y) * canvas_width + x, value, x < canvas_width)
    if (tl.program_id(0) == 0) & (y == 0):
        tl.store(image_size, height)
        tl.store(image_size + 1, width)
        tl.store(source_size, source_height)
        tl.store(source_size + 1, source_width)
