"""The steps after an engine: find each mask's window in the original image, and paste the mask inside it.

`sizes` is the last two dimensions of `shapes`, the resized image's height and width, and the original's. EXTENT is a
box mask's side, a map's stride, or a number of vertices or keypoints. Pixels are handed out in runs of ROW_ALIGNMENT in
one row, each of which is one wide store.
"""

import triton
import triton.language as tl

from deploycc.kernels.common import load_box, load_boxes, store_boxes
from deploycc.kernels.coverage import (
    BOX_MASKS,
    BOXES,
    KEYPOINTS,
    POLYGONS,
    SAMPLED_MASKS,
    covers,
    mask_span,
    sampled_span,
    vertex,
)
from deploycc.kernels.sampling import ratio

_FAR = tl.constexpr(0x7FFFFFFF)


@triton.jit
def _runs(window: tl.tuple, first: tl.tensor, ROW_ALIGNMENT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The rows [BLOCK, 1] and columns [BLOCK, ROW_ALIGNMENT] of a window's runs from `first`."""
    run, per_row = first + tl.arange(0, BLOCK)[:, None], tl.cdiv(window[2] - window[0], ROW_ALIGNMENT)
    return window[1] + run // per_row, window[0] + run % per_row * ROW_ALIGNMENT + tl.arange(0, ROW_ALIGNMENT)[None, :]


@triton.jit
def clear_windows(windows: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, zero = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.int32)
    store_boxes(windows, row, (zero + _FAR, zero + _FAR, zero, zero), row < K)


@triton.jit
def _reach(low: tl.tensor, high: tl.tensor, size: tl.tensor, source: tl.tensor, STRIDE: tl.constexpr) -> tl.tuple:
    """Along one axis: the pixels of the original image that a map's mask can spread to from its box."""
    scale, limit = ratio(source, size), tl.cast(source, tl.float32)
    low, high = (low - (STRIDE + 2)) * scale - 1, (high + (STRIDE + 2)) * scale + 2
    low = tl.where(low > 0, tl.minimum(low, limit), 0.0)
    return low.to(tl.int32), tl.where(high > low, tl.minimum(high, limit), low).to(tl.int32)


@triton.jit
def find_windows(
    shapes: tl.tensor,
    sizes: tl.tuple,
    count: tl.tensor,  # [1]
    boxes: tl.tensor,  # [K, 4] in the resized image
    windows: tl.tensor,  # [K, 4], cleared: the bounds of each mask's pixels
    FORM: tl.constexpr,
    EXTENT: tl.constexpr,
    THRESHOLD: tl.constexpr,
    ROW_ALIGNMENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    detection = tl.program_id(1)
    if detection < tl.load(count):
        box = load_box(boxes, detection)
        x1, x2 = _reach(box[0], box[2], sizes[3], sizes[5], EXTENT)
        y1, y2 = _reach(box[1], box[3], sizes[2], sizes[4], EXTENT)
        first = tl.program_id(0) * BLOCK
        while first < tl.cdiv(x2 - x1, ROW_ALIGNMENT) * (y2 - y1):
            y, x = _runs((x1, y1, x2, y2), first, ROW_ALIGNMENT, BLOCK)
            inside = covers(shapes, sizes, detection, box, y, x, FORM, EXTENT, THRESHOLD) & (y < y2) & (x < x2)
            right = tl.max(tl.where(inside, x + 1, 0))
            if right > 0:
                tl.atomic_min(windows + 4 * detection, tl.min(tl.where(inside, x, _FAR)), sem="relaxed")
                tl.atomic_min(windows + 4 * detection + 1, tl.min(tl.where(inside, y, _FAR)), sem="relaxed")
                tl.atomic_max(windows + 4 * detection + 2, right, sem="relaxed")
                tl.atomic_max(windows + 4 * detection + 3, tl.max(tl.where(inside, y + 1, 0)), sem="relaxed")
            first += tl.num_programs(0) * BLOCK


@triton.jit
def place_boxes(
    shapes: tl.tensor,
    sizes: tl.tuple,
    count: tl.tensor,
    boxes: tl.tensor,
    placed: tl.tensor,  # [K, 4] in the original image
    windows: tl.tensor,  # [K, 4] int32: the pixels that each mask can touch, ends excluded
    offsets: tl.tensor,  # [K + 1] int64: where each window starts among the crops, and their total size
    outlines: tl.tensor,  # [K, EXTENT, 2] in the original image, or keypoints [K, EXTENT, 3]
    FORM: tl.constexpr,
    EXTENT: tl.constexpr,
    K: tl.constexpr,
    ROW_ALIGNMENT: tl.constexpr,
    BLOCK: tl.constexpr,
    POINTS: tl.constexpr,  # How many of each row's are taken at once.
) -> None:
    row = tl.arange(0, BLOCK)
    real = row < tl.minimum(tl.load(count), K)
    x1, y1, x2, y2 = load_boxes(boxes, row, real)
    scale_x, scale_y = ratio(sizes[5], sizes[3]), ratio(sizes[4], sizes[2])
    box = (x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y)
    if FORM == KEYPOINTS:
        for first in range(0, 3 * EXTENT, POINTS):
            field = first + tl.arange(0, POINTS)[None, :]
            at, there = row[:, None] * (3 * EXTENT) + field, (row < K)[:, None] & (field < 3 * EXTENT)
            scale = tl.where(field % 3 == 0, scale_x, tl.where(field % 3 == 1, scale_y, 1.0))
            tl.store(outlines + at, tl.load(shapes + at, there) * scale, there)
    elif FORM != BOXES:
        if FORM == BOX_MASKS:
            _, _, left, right = mask_span(box[0], box[2], sizes[5], EXTENT)
            _, _, top, bottom = mask_span(box[1], box[3], sizes[4], EXTENT)
        elif FORM == SAMPLED_MASKS:
            left, right = sampled_span(box[0], box[2], sizes[5])
            top, bottom = sampled_span(box[1], box[3], sizes[4])
        elif FORM == POLYGONS:
            right = tl.zeros((BLOCK,), tl.int32)
            left, top, bottom = right + _FAR, right + _FAR, right
            for first in range(0, EXTENT, POINTS):  # Lanes past an end repeat the last row or vertex.
                corner = first + tl.arange(0, POINTS)[None, :]
                at = 2 * (tl.minimum(row, K - 1)[:, None] * EXTENT + tl.minimum(corner, EXTENT - 1))
                exact_x, x = vertex(shapes + at, sizes[3], sizes[5])
                exact_y, y = vertex(shapes + at + 1, sizes[2], sizes[4])
                tl.store(outlines + at, exact_x, (row < K)[:, None] & (corner < EXTENT))
                tl.store(outlines + at + 1, exact_y, (row < K)[:, None] & (corner < EXTENT))
                left, top = tl.minimum(left, tl.min(x, 1)), tl.minimum(top, tl.min(y, 1))
                right, bottom = tl.maximum(right, tl.max(x, 1) + 1), tl.maximum(bottom, tl.max(y, 1) + 1)
        else:
            left, top = tl.load(windows + 4 * row, real, 0), tl.load(windows + 4 * row + 1, real, 0)
            right, bottom = tl.load(windows + 4 * row + 2, real, 0), tl.load(windows + 4 * row + 3, real, 0)
            left, top = tl.minimum(left, right), tl.minimum(top, bottom)
            box = (left.to(tl.float32), top.to(tl.float32), right.to(tl.float32), bottom.to(tl.float32))
            tl.debug_barrier()  # Other threads write these rows below.
        window = (tl.where(real, left, 0), tl.where(real, top, 0), tl.where(real, right, 0), tl.where(real, bottom, 0))
        store_boxes(windows, row, window, row < K)
        pitch = tl.cdiv(window[2] - window[0], ROW_ALIGNMENT) * ROW_ALIGNMENT
        tl.store(offsets, 0)
        tl.store(offsets + 1 + row, tl.cumsum(pitch.to(tl.int64) * (window[3] - window[1]), 0), row < K)
    store_boxes(placed, row, box, row < K)


@triton.jit
def paste_masks(
    shapes: tl.tensor,
    sizes: tl.tuple,
    placed: tl.tensor,
    windows: tl.tensor,
    offsets: tl.tensor,
    crops: tl.tensor,  # uint8 0 or 1: each window's rows, padded to ROW_ALIGNMENT
    FORM: tl.constexpr,
    EXTENT: tl.constexpr,
    THRESHOLD: tl.constexpr,
    ROW_ALIGNMENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    detection = tl.program_id(1)
    box, window = load_box(placed, detection), load_box(windows, detection)
    runs = tl.cdiv(window[2] - window[0], ROW_ALIGNMENT) * (window[3] - window[1])
    crop = crops + tl.load(offsets + detection) // ROW_ALIGNMENT * ROW_ALIGNMENT  # Shows Triton it is aligned.
    first = tl.program_id(0) * BLOCK
    while first < runs:
        y, x = _runs(window, first, ROW_ALIGNMENT, BLOCK)
        inside = covers(shapes, sizes, detection, box, y, x, FORM, EXTENT, THRESHOLD)
        run = first + tl.arange(0, BLOCK)[:, None]
        tl.store(crop + run * ROW_ALIGNMENT + tl.arange(0, ROW_ALIGNMENT)[None, :], inside.to(tl.uint8), run < runs)
        first += tl.num_programs(0) * BLOCK
