"""ONNX's NonMaxSuppression, for any number of boxes and with thresholds that are tensors.

A segment is one class of one image. Its candidates are listed, sorted, and then swept against the boxes kept so
far, so memory is linear in the boxes: a one-stage detector has 25,000 for each of 80 classes.
"""

import triton
import triton.language as tl

from deploycc.kernels.common import exceeds, iou_limit, key_index, load_boxes, pack_key, store_boxes
from deploycc.kernels.top_k import rank_block


@triton.jit
def list_candidates(
    scores: tl.tensor,  # [S, N]
    n: tl.tensor,
    real: tl.tensor,  # [1]: only this many boxes, the first, take part
    threshold: tl.tensor,  # [1]
    keys: tl.tensor,  # [S, N]
    found: tl.tensor,  # [S]
    THRESHOLDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * n
    end = tl.minimum(tl.load(real), n)
    total = 0
    start = 0
    while start < end:
        at = start + tl.arange(0, BLOCK)
        chosen = at < end
        score = tl.load(scores + first + at, chosen, 0.0)
        if THRESHOLDED:
            chosen &= score > tl.load(threshold)
        tl.store(keys + first + total + tl.cumsum(chosen.to(tl.int32), 0) - 1, pack_key(score, at), chosen)
        total += tl.sum(chosen.to(tl.int32), 0)
        start += BLOCK
    tl.store(found + tl.program_id(0), total)


@triton.jit
def sort_candidates(
    keys: tl.tensor,
    found: tl.tensor,
    n: tl.tensor,
    order: tl.tensor,  # [S, N] box indices, best first
    BLOCK: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * n
    total = tl.load(found + tl.program_id(0))
    start = tl.program_id(1) * BLOCK
    while start < total:
        key, rank, listed = rank_block(keys + first, start, total, 0x7FFFFFFF, BLOCK)
        tl.store(order + first + rank, key_index(key), listed)
        start += tl.num_programs(1) * BLOCK


@triton.jit
def _corners(box: tl.tuple, CENTERS: tl.constexpr) -> tl.tuple:
    """Low corner, then high corner. Unlike `minimum`, `where` keeps a NaN, so that such a box overlaps nothing."""
    a, b, c, d = box
    if CENTERS:
        corners = (a - c * 0.5, b - d * 0.5, a + c * 0.5, b + d * 0.5)
    else:
        corners = (tl.where(a >= c, c, a), tl.where(b >= d, d, b), tl.where(a >= c, a, c), tl.where(b >= d, b, d))
    return corners


@triton.jit
def _pairs(a: tl.tuple, b: tl.tuple, threshold: tl.tuple) -> tl.tensor:
    """[a, b]: whether the two overlap by more than the threshold."""
    rows = (a[0][:, None], a[1][:, None], a[2][:, None], a[3][:, None])
    return exceeds(rows, (b[0][None, :], b[1][None, :], b[2][None, :], b[3][None, :]), threshold)


@triton.jit
def keep_boxes(
    boxes: tl.tensor,  # [B, N, 4]
    order: tl.tensor,
    found: tl.tensor,
    cap: tl.tensor,  # [1] int64
    iou_threshold: tl.tensor,  # [1]
    classes: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    kept: tl.tensor,  # [S, K] box indices
    kept_boxes: tl.tensor,  # [S, K, 4] corners
    counts: tl.tensor,  # [S]
    CENTERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A block of candidates meets the boxes kept before it, and then settles within itself as `nms.sweep` does."""
    segment = tl.program_id(0).to(tl.int64)
    boxes += segment // classes * n * 4
    order += segment * n
    kept += segment * k
    kept_boxes += segment * k * 4
    total = tl.load(found + segment)
    most = tl.maximum(tl.minimum(tl.load(cap), k), 0).to(tl.int32)
    threshold = iou_limit(tl.maximum(tl.load(iou_threshold), 0.0))  # Boxes that do not meet never suppress.
    lane = tl.arange(0, BLOCK)
    count = 0
    start = 0
    while (start < total) & (count < most):
        listed = start + lane < total
        index = tl.load(order + start + lane, listed, 0)
        box = _corners(load_boxes(boxes, index, listed), CENTERS)
        hits = tl.zeros((BLOCK, BLOCK), tl.int32)
        earlier = 0
        while earlier < count:  # Masked rows are empty boxes, which overlap nothing.
            hits |= _pairs(load_boxes(kept_boxes, earlier + lane, earlier + lane < count), box, threshold).to(tl.int32)
            earlier += BLOCK
        alive = listed.to(tl.int32) & (1 - tl.max(hits, 0))

        beats = (_pairs(box, box, threshold) & (lane[:, None] < lane[None, :])).to(tl.int32)
        keep = alive
        changed = 1
        while changed > 0:
            settled = alive & (1 - tl.max(beats & keep[:, None], 0))
            changed = tl.max(settled ^ keep, 0)
            keep = settled
        place = count + tl.cumsum(keep, 0) - 1
        tl.store(kept + place, index, (keep > 0) & (place < most))
        store_boxes(kept_boxes, place, box, (keep > 0) & (place < most))
        count = tl.minimum(count + tl.sum(keep, 0), most)
        start += BLOCK
        tl.debug_barrier()  # The next block reads `kept_boxes` from other threads.
    tl.store(counts + segment, count)


@triton.jit
def write_selected(
    kept: tl.tensor,
    counts: tl.tensor,
    classes: tl.tensor,
    k: tl.tensor,
    selected: tl.tensor,  # [S * K, 3]: image, class and box. Rows past the count are zero.
    count: tl.tensor,  # [1]
    BLOCK: tl.constexpr,
) -> None:
    segment = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    before = 0
    total = 0
    start = 0
    while start < tl.num_programs(0):
        lengths = tl.load(counts + start + lane, start + lane < tl.num_programs(0), 0)
        before += tl.sum(tl.where(start + lane < segment, lengths, 0), 0)
        total += tl.sum(lengths, 0)
        start += BLOCK
    at = tl.program_id(1) * BLOCK + lane
    own = segment.to(tl.int64) * k + at
    chosen = at < tl.load(counts + segment)
    row = (
        tl.zeros_like(at) + segment // classes,
        tl.zeros_like(at) + segment % classes,
        tl.load(kept + own, chosen, 0),
    )
    for column in tl.static_range(3):
        tl.store(selected + (before + at).to(tl.int64) * 3 + column, row[column], chosen)
        tl.store(selected + own * 3 + column, 0, (at < k) & (own >= total))
    tl.store(count, total, (segment == 0) & (tl.program_id(1) == 0))
