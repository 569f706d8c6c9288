"""RoIAlign or RoIPool over a whole feature pyramid in one launch."""

import triton
import triton.language as tl

from deploycc.kernels.common import load_box, pick

AVERAGE, MAX, CORNER_MAX, POOL, MMCV_POOL = map(tl.constexpr, range(5))


@triton.jit
def _bins(
    low: tl.tensor,
    high: tl.tensor,
    place: tl.tensor,
    extent: tl.tensor,
    BINS: tl.constexpr,
    SAMPLES: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """Along one axis: each bin's start, the bin size, samples a bin, each bin's first sample, and steps."""
    if ALIGNED:
        low, high = low - 0.5, high - 0.5
        side = high - low
    else:
        side = tl.maximum(high - low, 1.0)
    size = tl.div_rn(side, tl.cast(BINS, tl.float32))
    start = low + place.to(tl.float32) * size
    if SAMPLES > 0:
        samples, first, steps = tl.cast(SAMPLES, tl.float32), tl.zeros_like(start), tl.cast(SAMPLES, tl.int32)
    else:
        # Adaptive samples lie over half a pixel apart, so however huge the box, only about 2 * extent of a
        # bin's fall on the map. Visiting those and one beyond keeps the result exact and the time bounded.
        samples = tl.maximum(tl.ceil(size), 0.0)
        first = tl.maximum(tl.minimum(tl.floor((-1 - start) * samples / size) - 2, samples - 1), 0.0)
        steps = tl.minimum(samples, (2 * extent + 10).to(tl.float32)).to(tl.int32)
    return start, size, samples, first, steps


@triton.jit
def _taps(axis: tl.tuple, step: tl.tensor, extent: tl.tensor) -> tl.tuple:
    """One sample of each bin: its two pixels, the second one's weight, and if it exists and is on the map."""
    sample = axis[3] + tl.cast(step, tl.float32)
    at = axis[0] + tl.div_rn((sample + 0.5) * axis[1], axis[2])
    on_map = (sample < axis[2]) & (at >= -1) & (at <= extent)
    at = tl.minimum(tl.maximum(tl.where(on_map, at, 0.0), 0.0), (extent - 1).to(tl.float32))
    near = at.to(tl.int32)
    return near, tl.minimum(near + 1, extent - 1), at - near.to(tl.float32), on_map, sample < axis[2]


@triton.jit
def _widened(stored: tl.tensor) -> tl.tensor:
    """INT8 as FP32. Plus 128, it becomes the last bits of 1.5 x 2^23. A GPU's own conversion is on its slowest unit."""
    return (stored.to(tl.uint8, bitcast=True).to(tl.int32) ^ 0x4B400080).to(tl.float32, bitcast=True) - 12583040.0


@triton.jit
def _align(
    planes: tl.tensor,
    rows: tl.tuple,
    columns: tl.tuple,
    wanted: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    GROUP: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tensor:
    """The sum or the maximum over each bin's samples."""
    pooled = tl.zeros(wanted.shape, tl.float32)
    if MODE != AVERAGE:
        pooled += tl.where(rows[2] * columns[2] > 0, -float("inf"), 0.0)
    row_step = 0
    while row_step < rows[4]:
        top, bottom, down, row_on_map, row_exists = _taps(rows, row_step, height)
        column_step = 0
        while column_step < columns[4]:
            left, right, across, column_on_map, column_exists = _taps(columns, column_step, width)
            read = wanted & (row_on_map & column_on_map)
            a = tl.load(planes + (top * width + left) * GROUP, read, 0.0)
            b = tl.load(planes + (top * width + right) * GROUP, read, 0.0)
            c = tl.load(planes + (bottom * width + left) * GROUP, read, 0.0)
            d = tl.load(planes + (bottom * width + right) * GROUP, read, 0.0)
            if a.dtype == tl.int8:
                a, b, c, d = _widened(a), _widened(b), _widened(c), _widened(d)
            else:
                a, b, c, d = a.to(tl.float32), b.to(tl.float32), c.to(tl.float32), d.to(tl.float32)
            weights = ((1 - down) * (1 - across), (1 - down) * across, down * (1 - across), down * across)
            if MODE == CORNER_MAX:
                value = tl.maximum(a * weights[0], b * weights[1])
                value = tl.maximum(value, tl.maximum(c * weights[2], d * weights[3]))
            else:
                value = tl.fma(a, weights[0], pooled if MODE == AVERAGE else tl.zeros_like(pooled))
                value = tl.fma(d, weights[3], tl.fma(c, weights[2], tl.fma(b, weights[1], value)))
            if MODE != AVERAGE:
                value = tl.where(row_exists & column_exists, tl.maximum(pooled, value), pooled)
            pooled = value
            column_step += 1
        row_step += 1
    return pooled


@triton.jit
def _pool_edges(
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    place: tl.tensor,
    extent: tl.tensor,
    BINS: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tuple:
    """Along one axis: each RoIPool bin's first pixel, and the one after its last."""
    at, bins, limit = place.to(tl.float32), tl.cast(BINS, tl.float32), extent.to(tl.float32)
    if MODE == POOL:
        low = tl.where(low < 0, -1.0, 1.0) * tl.floor(tl.abs(low * scale) + 0.5)
        high = tl.where(high < 0, -1.0, 1.0) * tl.floor(tl.abs(high * scale) + 0.5)
        size = tl.div_rn(tl.maximum(high - low + 1, 1.0), bins)
        first, stop = tl.floor(at * size) + low, tl.ceil((at + 1) * size) + low
    else:
        size = tl.div_rn((high + 1) * scale - low * scale, bins)
        first, stop = tl.floor(at * size + low * scale), tl.where(size > 0, tl.ceil((at + 1) * size + low * scale), 0.0)
    return tl.minimum(tl.maximum(first, 0.0), limit).to(tl.int32), tl.minimum(tl.maximum(stop, 0.0), limit).to(tl.int32)


@triton.jit
def _pool(
    planes: tl.tensor,
    box: tl.tuple,
    scale: tl.tensor,
    cell: tl.tensor,
    wanted: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    GROUP: tl.constexpr,
    OUT_H: tl.constexpr,
    OUT_W: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tensor:
    """The largest of each bin's pixels, or 0 if it has none."""
    top, bottom = _pool_edges(box[1], box[3], scale, cell // OUT_W, height, OUT_H, MODE)
    left, right = _pool_edges(box[0], box[2], scale, cell % OUT_W, width, OUT_W, MODE)
    pooled = tl.full(wanted.shape, -float("inf"), tl.float32)
    rows, columns = tl.max(bottom - top), tl.max(right - left)
    step = 0
    while step < tl.maximum(rows, 0) * columns:
        y, x = top + step // columns, left + step % columns
        read = wanted & ((y < bottom) & (x < right))
        value = tl.load(planes + (y * width + x) * GROUP, read, 0.0).to(tl.float32)
        pooled = tl.where(read, tl.maximum(pooled, value), pooled)
        step += 1
    return tl.where((bottom > top) & (right > left), pooled, 0.0)


@triton.jit
def _plane_starts(
    item: tl.tensor, channel: tl.tensor, pixels: tl.tensor, C: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """Where each channel of one item of the batch has its first pixel. The next is GROUP further on."""
    GROUPS: tl.constexpr = (C + GROUP - 1) // GROUP
    within = channel if GROUPS == 1 else channel // GROUP * pixels * GROUP + channel % GROUP
    return item.to(tl.int64) * pixels * (GROUPS * GROUP) + within


@triton.jit
def pyramid_roi_align(
    features: tl.tuple,  # [B, C, H, W] for each level
    heights: tl.tuple,
    widths: tl.tuple,
    batch: tl.tensor,
    rois: tl.tensor,  # [N, 4]
    image_index: tl.tensor,  # [N]; a row whose index is not in 0..B-1 pools to zeros
    out: tl.tensor,  # [N, C, OUT_H, OUT_W]
    C: tl.constexpr,
    IN_GROUP: tl.constexpr,  # Memory is N, C / G, H, W, G for this G: 1 is linear, and C or more is channels-last.
    OUT_GROUP: tl.constexpr,
    SCALES: tl.constexpr,
    GAINS: tl.constexpr,  # Output units for each input unit, by level; 1 unless the features are INT8.
    LEVEL_AREAS: tl.constexpr,  # The least box area of each level.
    OUT_H: tl.constexpr,
    OUT_W: tl.constexpr,
    SAMPLES: tl.constexpr,  # For each bin and axis; 0 is adaptive.
    ALIGNED: tl.constexpr,
    MODE: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
) -> None:
    """A program pools a tile of channels and bins of one RoI.

    An RoI's programs are neighbours in the grid, so the pixels that they share are still in cache.
    """
    BINS: tl.constexpr = OUT_H * OUT_W
    BIN_TILES: tl.constexpr = (BINS + BLOCK_BINS - 1) // BLOCK_BINS
    TILES: tl.constexpr = BIN_TILES * ((C + BLOCK_C - 1) // BLOCK_C)
    roi, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    channel = (tile // BIN_TILES * BLOCK_C + tl.arange(0, BLOCK_C))[:, None]
    cell = (tile % BIN_TILES * BLOCK_BINS + tl.arange(0, BLOCK_BINS))[None, :]
    pooled = tl.zeros((BLOCK_C, BLOCK_BINS), tl.float32)

    image = tl.load(image_index + roi)
    x1, y1, x2, y2 = load_box(rois, roi)
    area = (x2 - x1) * (y2 - y1)
    if (image >= 0) & (image < batch) & (tl.abs(area) < float("inf")):  # False for NaN too.
        level = 0
        scale, gain = tl.cast(SCALES[0], tl.float32), tl.cast(GAINS[0], tl.float32)
        for i in tl.static_range(1, len(features)):
            level = tl.where(area >= LEVEL_AREAS[i], i, level)
            scale = tl.where(area >= LEVEL_AREAS[i], SCALES[i], scale)
            gain = tl.where(area >= LEVEL_AREAS[i], GAINS[i], gain)
        height, width = pick(heights, level), pick(widths, level)
        planes = pick(features, level) + _plane_starts(image, channel, height * width, C, IN_GROUP)
        box, wanted = (x1, y1, x2, y2), (channel < C) & (cell < BINS)
        if MODE >= POOL:
            pooled = gain * _pool(planes, box, scale, cell, wanted, height, width, IN_GROUP, OUT_H, OUT_W, MODE)
        else:
            rows = _bins(y1 * scale, y2 * scale, cell // OUT_W, height, OUT_H, SAMPLES, ALIGNED)
            columns = _bins(x1 * scale, x2 * scale, cell % OUT_W, width, OUT_W, SAMPLES, ALIGNED)
            pooled = _align(planes, rows, columns, wanted, height, width, IN_GROUP, MODE)
            pooled *= gain / tl.maximum(rows[2] * columns[2], 1.0) if MODE == AVERAGE else gain

    if out.dtype.element_ty == tl.int8:
        # At 1.5 * 2^23, FP32 has no fraction left, so adding that rounds to the nearest even integer.
        pooled = (tl.minimum(tl.maximum(pooled, -128.0), 127.0) + 12582912.0) - 12582912.0
    stored = (channel < (C + OUT_GROUP - 1) // OUT_GROUP * OUT_GROUP) & (cell < BINS)  # Padding channels get zeros.
    tl.store(out + _plane_starts(roi, channel, BINS, C, OUT_GROUP) + cell * OUT_GROUP, pooled, stored)
