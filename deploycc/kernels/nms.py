"""Exact greedy NMS within segments (pyramid levels or classes), and the merge of what the segments keep.

Sorted segments that keep most of their boxes use a bit matrix: `overlap_matrix`, then `sweep`. Unsorted
segments that keep few use `_take_best`. Either way a segment ends as a list of keys, best first.
"""

import triton
import triton.language as tl

from deploycc.kernels.common import (
    NO_KEY,
    decode_boxes,
    exceeds,
    iou_limit,
    key_index,
    key_score,
    load_boxes,
    store_boxes,
)


@triton.jit
def overlap_matrix(
    boxes: tl.tensor,  # [S, K, 4], best first
    found: tl.tensor,  # [S]; the first min(found, K) rows are filled
    matrix: tl.tensor,  # [S, ceil(K/32), K]: bit j of [w, i] says that box 32w + j is better and overlaps i
    K: tl.constexpr,
    IOU_THRESHOLD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    word, segment = tl.program_id(1), tl.program_id(2)
    total = tl.minimum(tl.load(found + segment), K)
    first = tl.program_id(0) * BLOCK
    if (first < total) & (word * 32 < first + BLOCK):  # `sweep` reads nothing above the diagonal.
        bit = tl.arange(0, 32)
        row, better = first + tl.arange(0, BLOCK), word * 32 + bit
        a = load_boxes(boxes, segment * K + better, better < total)
        b = load_boxes(boxes, segment * K + row, row < total)
        hit = exceeds(
            (a[0][:, None], a[1][:, None], a[2][:, None], a[3][:, None]),
            (b[0][None, :], b[1][None, :], b[2][None, :], b[3][None, :]),
            iou_limit(IOU_THRESHOLD),
        )
        bits = (hit & (better[:, None] < row[None, :])).to(tl.int32) << bit[:, None]
        words = matrix + (segment * tl.num_programs(1) + word).to(tl.int64) * K
        tl.store(words + row, tl.sum(bits, 0), row < total)


@triton.jit
def sweep(
    keys: tl.tensor,  # [S, K]
    found: tl.tensor,
    matrix: tl.tensor,
    kept_bits: tl.tensor,  # [S, ceil(K/BLOCK) * BLOCK/32]
    kept: tl.tensor,  # [S, K] keys
    kept_counts: tl.tensor,  # [S]
    K: tl.constexpr,
    ENOUGH: tl.constexpr,  # It may stop once it has kept so many.
    BLOCK: tl.constexpr,
) -> None:
    """Settle BLOCK boxes at a time, by iterating "kept unless a kept better box overlaps" to its fixed point.

    That point is the greedy result. Reaching it takes as many rounds as the longest chain of suppressions
    in the block, typically a handful, where a serial scan takes one step a box.
    """
    WORDS: tl.constexpr = BLOCK // 32
    EARLIER: tl.constexpr = 8192 // BLOCK  # Words of earlier blocks that are read at once.
    segment = tl.program_id(0)
    matrix += segment.to(tl.int64) * ((K + 31) // 32 * K)
    kept_bits += segment * ((K + BLOCK - 1) // BLOCK * WORDS)
    total = tl.minimum(tl.load(found + segment), K)
    lane = tl.arange(0, BLOCK)
    count = 0
    first = 0
    while (first < total) & (count < ENOUGH):
        row = first + lane
        key = tl.load(keys + segment * K + row, row < total, NO_KEY)
        alive = (key != NO_KEY).to(tl.int32)
        earlier = 0
        while earlier < first // 32:
            word = earlier + tl.arange(0, EARLIER)[:, None]
            tile = tl.load(matrix + word * K + row[None, :], (word < first // 32) & (row < total)[None, :], 0)
            hits = tile & tl.load(kept_bits + word, word < first // 32, 0)
            alive &= 1 - tl.max((hits != 0).to(tl.int32), 0)
            earlier += EARLIER

        own = first // 32 + tl.arange(0, WORDS)
        below = (row < total)[None, :] & (own[:, None] * 32 <= row[None, :])
        block = tl.load(matrix + own[:, None] * K + row[None, :], below, 0)
        keep = alive
        bits = tl.full((WORDS,), 0, tl.int32)
        changed = 1
        while changed > 0:
            bits = tl.sum(tl.reshape(keep << (lane % 32), (WORDS, 32)), 1)
            settled = alive & (1 - tl.max(((block & bits[:, None]) != 0).to(tl.int32), 0))
            changed = tl.max(settled ^ keep, 0)
            keep = settled
        tl.store(kept_bits + own, bits)
        tl.store(kept + segment * K + count + tl.cumsum(keep, 0) - 1, key, keep > 0)
        count += tl.sum(keep, 0)
        first += BLOCK
        tl.debug_barrier()  # The next block reads `kept_bits` from other threads.
    tl.store(kept_counts + segment, count)


@triton.jit
def find_candidates(
    logits: tl.tensor,  # [B, R, CLASSES]
    deltas: tl.tensor,  # [B, R, CLASSES, 4]
    rois: tl.tensor,  # [B, R, 4]
    roi_counts: tl.tensor,  # [B]
    image_sizes: tl.tensor,  # [B, 2]
    scores: tl.tensor,  # [B, CLASSES, R], so that a class reads its own in one piece; 0 if no candidate
    boxes: tl.tensor,  # [B, R, CLASSES, 4], written for candidates only
    tallies: tl.tensor,  # [B, programs, 2]: each program's number of candidates and their largest coordinate
    R: tl.constexpr,
    CLASSES: tl.constexpr,
    BACKGROUND: tl.constexpr,
    SCORE_THRESHOLD: tl.constexpr,
    WEIGHTS: tl.constexpr,
    GROWTH: tl.constexpr,
    MIN_SIDE: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    """Softmax, then decoding of the few pairs that pass the threshold."""
    image = tl.program_id(1)
    start = image.to(tl.int64) * (R * CLASSES)
    pair = tl.arange(0, BLOCK_R * BLOCK_CLASSES)
    row, label = tl.program_id(0) * BLOCK_R + pair // BLOCK_CLASSES, pair % BLOCK_CLASSES
    index, inside = row * CLASSES + label, (row < R) & (label < CLASSES)
    logit = tl.load(logits + start + index, inside, -float("inf")).to(tl.float32)
    logit = tl.reshape(logit, (BLOCK_R, BLOCK_CLASSES))
    odds = tl.exp(logit - tl.max(logit, 1)[:, None])
    score = tl.reshape(odds / tl.sum(odds, 1)[:, None], (BLOCK_R * BLOCK_CLASSES,))

    alive = inside & (label != BACKGROUND) & (row < tl.load(roi_counts + image)) & (score > SCORE_THRESHOLD)
    roi, delta = load_boxes(rois, image * R + row, alive), load_boxes(deltas + start * 4, index, alive)
    box, usable = decode_boxes(roi, delta, image_sizes + 2 * image, WEIGHTS, GROWTH, MIN_SIDE)
    alive &= usable
    store_boxes(boxes + start * 4, index, box, alive)
    tl.store(scores + start + label * R + row, tl.where(alive, score, 0.0), inside)
    tally = tallies + 2 * (image * tl.num_programs(0) + tl.program_id(0))
    tl.store(tally, tl.sum(alive.to(tl.float32), 0))
    tl.store(tally + 1, tl.max(tl.where(alive, tl.maximum(box[2], box[3]), 0.0), 0))


@triton.jit
def _take_best(
    score: tl.tensor,  # A candidate's is above 0.
    row: tl.tensor,
    label: tl.tensor,
    boxes: tl.tensor,  # A row's is the (row x STRIDE)th, plus `shift`.
    shift: tl.tensor,
    kept: tl.tensor,
    CLASSES: tl.constexpr,
    STRIDE: tl.constexpr,
    K: tl.constexpr,
    IOU_THRESHOLD: tl.constexpr,
) -> tl.tensor:
    """One program holds one class of one image in registers, and keeps its best remaining box in turn.

    It can stop after K, since a class's later boxes cannot be among the image's best K. Returns how many it kept.
    """
    x1, y1, x2, y2 = load_boxes(boxes, row * STRIDE, score > 0)
    box, limit = (x1 + shift, y1 + shift, x2 + shift, y2 + shift), iou_limit(IOU_THRESHOLD)
    # Positive floats order as their bits do. A warp finds the largest of 32-bit integers in one instruction.
    left = tl.where(score > 0, score.to(tl.int32, bitcast=True), 0)
    best = tl.max(left, 0)
    count = 0
    while (best > 0) & (count < K):
        first = tl.min(tl.where(left == best, row, 0x7FFFFFFF), 0)
        # The key that `pack_key` gives a positive score.
        tl.store(kept + count, ((best.to(tl.int64) + 0x80000000) << 31) | (0x7FFFFFFF - (first * CLASSES + label)))
        own = boxes + first * (4 * STRIDE)
        winner = (tl.load(own) + shift, tl.load(own + 1) + shift, tl.load(own + 2) + shift, tl.load(own + 3) + shift)
        left = tl.where((row == first) | exceeds(winner, box, limit), 0, left)
        best = tl.max(left, 0)
        count += 1
    return count


@triton.jit
def suppress_shared(
    boxes: tl.tensor,  # [B, R, 4]
    scores: tl.tensor,  # [B, R, CLASSES]; a candidate's is above 0
    listed: tl.tensor,  # [B, CLASSES, FEW] rows
    kept: tl.tensor,  # [B, CLASSES, K] keys that index an image's `scores`
    kept_counts: tl.tensor,  # [B, CLASSES]
    R: tl.constexpr,
    CLASSES: tl.constexpr,
    K: tl.constexpr,
    IOU_THRESHOLD: tl.constexpr,
    BLOCK: tl.constexpr,
    FEW: tl.constexpr,
) -> None:
    """NMS in one class, on boxes that all classes share. Most classes have few of the rows, and hold only those."""
    image, label = tl.program_id(1), tl.program_id(0)
    segment = image * CLASSES + label
    boxes += image * (R * 4)
    scores += image.to(tl.int64) * (R * CLASSES) + label
    listed += segment * FEW
    kept += segment * K
    row = tl.arange(0, BLOCK)
    score = tl.load(scores + row * CLASSES, row < R, 0.0)
    total = tl.sum((score > 0).to(tl.int32), 0) if FEW < BLOCK else BLOCK
    if FEW < BLOCK and total <= FEW:
        tl.store(listed + tl.cumsum((score > 0).to(tl.int32), 0) - 1, row, score > 0)
        tl.debug_barrier()
        real = tl.arange(0, FEW) < total
        rows = tl.load(listed + tl.arange(0, FEW), real, 0)
        few = tl.load(scores + rows * CLASSES, real, 0.0)
        count = _take_best(few, rows, label, boxes, 0.0, kept, CLASSES, 1, K, IOU_THRESHOLD)
    else:
        count = _take_best(score, row, label, boxes, 0.0, kept, CLASSES, 1, K, IOU_THRESHOLD)
    tl.store(kept_counts + segment, count)


@triton.jit
def suppress_class(
    scores: tl.tensor,
    boxes: tl.tensor,
    tallies: tl.tensor,
    kept: tl.tensor,  # [B, CLASSES - 1, K] keys that index an image's `boxes`
    kept_counts: tl.tensor,  # [B, CLASSES - 1]
    R: tl.constexpr,
    CLASSES: tl.constexpr,
    FIRST_LABEL: tl.constexpr,
    K: tl.constexpr,
    IOU_THRESHOLD: tl.constexpr,
    SHIFT_UP_TO: tl.constexpr,
    TALLIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """NMS in one class, on that class's own boxes."""
    image, label = tl.program_id(1), tl.program_id(0) + FIRST_LABEL
    segment = image * (CLASSES - 1) + tl.program_id(0)
    start = image.to(tl.int64) * (R * CLASSES)
    boxes += (start + label) * 4
    row = tl.arange(0, BLOCK)
    score = tl.load(scores + start + label * R + row, row < R, 0.0)
    count = 0
    if tl.max(score, 0) > 0:  # Most classes have no candidate.
        shift = 0.0
        if SHIFT_UP_TO > 0:
            tally = tallies + 2 * (image * TALLIES + row)
            few = tl.sum(tl.load(tally, row < TALLIES, 0.0), 0) <= SHIFT_UP_TO
            shift = tl.where(few, label * (tl.max(tl.load(tally + 1, row < TALLIES, 0.0), 0) + 1), 0.0)
        count = _take_best(score, row, label, boxes, shift, kept + segment * K, CLASSES, CLASSES, K, IOU_THRESHOLD)
    tl.store(kept_counts + segment, count)


@triton.jit
def merge_segments(
    kept: tl.tensor,  # [B, SEGMENTS, LENGTH] keys, best first
    kept_counts: tl.tensor,  # [B, SEGMENTS]
    boxes: tl.tensor,  # [B, BOXES, 4], by key index
    out_count: tl.tensor,  # [B]
    out_boxes: tl.tensor,  # [B, K, 4]. If BOXES is 0, [B, K]: the key index divided by CLASSES.
    out_scores: tl.tensor,  # [B, K]
    out_labels: tl.tensor,  # [B, K]: the key index modulo CLASSES. Untouched if CLASSES is 0.
    SEGMENTS: tl.constexpr,
    LENGTH: tl.constexpr,
    BOXES: tl.constexpr,
    CLASSES: tl.constexpr,
    K: tl.constexpr,
    SEARCH_STEPS: tl.constexpr,  # The bit length of LENGTH.
    BLOCK: tl.constexpr,
    BLOCK_SEGMENTS: tl.constexpr,
) -> None:
    """Each key finds its row of the output by binary search in all of its image's lists at once."""
    segment, image = tl.program_id(1), tl.program_id(2)
    kept += image.to(tl.int64) * (SEGMENTS * LENGTH)
    kept_counts += image * SEGMENTS
    first = tl.program_id(0) * BLOCK
    at = first + tl.arange(0, BLOCK)
    length = tl.load(kept_counts + segment)
    if (first < length) | (segment == 0):  # The first segment's programs also clear the unused rows.
        key = tl.load(kept + segment * LENGTH + at, at < length, NO_KEY)
        rank = tl.full((BLOCK,), 0, tl.int32)
        total = 0
        for start in range(0, SEGMENTS, BLOCK_SEGMENTS):
            other = start + tl.arange(0, BLOCK_SEGMENTS)
            lengths = tl.load(kept_counts + other, other < SEGMENTS, 0)
            ahead = tl.full((BLOCK_SEGMENTS, BLOCK), 0, tl.int32)
            for step in range(SEARCH_STEPS):
                probe = ahead + (1 << (SEARCH_STEPS - 1 - step))
                rival = tl.load(kept + other[:, None] * LENGTH + probe - 1, probe <= lengths[:, None], NO_KEY)
                ahead = tl.where(rival > key[None, :], probe, ahead)
            rank += tl.sum(ahead, 0)
            total += tl.sum(lengths, 0)

        chosen = (at < length) & (rank < K)
        unused = (segment == 0) & (at >= total) & (at < K)
        zero = tl.full((BLOCK,), 0, tl.float32)
        if BOXES > 0:
            box = load_boxes(boxes + image.to(tl.int64) * (BOXES * 4), key_index(key), chosen)
            store_boxes(out_boxes, image * K + rank, box, chosen)
            store_boxes(out_boxes, image * K + at, (zero, zero, zero, zero), unused)
        else:
            tl.store(out_boxes + image * K + rank, key_index(key) // CLASSES, chosen)
            tl.store(out_boxes + image * K + at, 0, unused)
        tl.store(out_scores + image * K + rank, key_score(key), chosen)
        tl.store(out_scores + image * K + at, zero, unused)
        if CLASSES > 0:
            tl.store(out_labels + image * K + rank, key_index(key) % CLASSES, chosen)
            tl.store(out_labels + image * K + at, 0, unused)
        tl.store(out_count + image, tl.minimum(total, K), (segment == 0) & (first == 0))
