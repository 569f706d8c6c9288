"""Mask NMS on bit-packed masks. Soft masks live only in registers, until those of the results are written.

Each wanted mask is made once, and leaves its bits, its area, its bounds and its sum. Intersections are population
counts, so they are exact. All sums are integers, so no result depends on the order in which a GPU works. A *pair* is a
mask's number times CLASSES plus a class. An *extent* is an area and then x1, y1, x2, y2, ends excluded.
"""

import triton
import triton.language as tl

from deploycc.kernels.common import NO_KEY, key_index, key_score, pack_key, store_boxes
from deploycc.kernels.mask_makers import soft_masks
from deploycc.kernels.top_k import count_greater, rank_block

_FAR = tl.constexpr(0x7FFFFFFF)
_UNIT = tl.constexpr(2.0**24)  # Sums of probabilities count in steps of its inverse.


@triton.jit
def mark_wanted(
    scores: tl.tensor,  # [B, N, CLASSES]
    wanted: tl.tensor,  # [B, N]: whether any class is above the threshold
    extents: tl.tensor,  # [B, N, 5], cleared here
    sums: tl.tensor,  # [B, N] int64, cleared here
    alive: tl.tensor,  # [B], cleared here
    N: tl.constexpr,
    CLASSES: tl.constexpr,
    SCORE_THRESHOLD: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    number, label = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_CLASSES)[None, :]
    mask = tl.program_id(1) * N + number
    score = tl.load(
        scores + mask.to(tl.int64)[:, None] * CLASSES + label, (number < N)[:, None] & (label < CLASSES), 0.0
    )
    tl.store(wanted + mask, tl.max((score > SCORE_THRESHOLD).to(tl.int32), 1), number < N)
    tl.store(sums + mask, 0, number < N)
    for field in tl.static_range(5):
        tl.store(extents + 5 * mask + field, _FAR if field == 1 or field == 2 else 0, number < N)
    tl.store(alive + tl.program_id(1), 0, tl.program_id(0) == 0)


@triton.jit
def list_wanted(wanted: tl.tensor, listed: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """listed [B, 1 + N]: how many masks are wanted, and then their numbers in order."""
    number = tl.arange(0, BLOCK)
    flag = tl.load(wanted + tl.program_id(0) * N + number, number < N, 0)
    listed += tl.program_id(0) * (N + 1)
    tl.store(listed + tl.cumsum(flag, 0), number, flag > 0)
    tl.store(listed, tl.sum(flag, 0))


@triton.jit
def measure_masks(
    maps: tl.tuple,
    heights: tl.tuple,
    widths: tl.tuple,
    weights: tl.tuple,
    listed: tl.tensor,
    extents: tl.tensor,
    sums: tl.tensor,
    bits: tl.tensor,  # [B, N, words]: bit j of word w is pixel 32 w + j
    N: tl.constexpr,
    MASK_THRESHOLD: tl.constexpr,
    KIND: tl.constexpr,
    ENDS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SHARED_KERNELS: tl.constexpr,
    BIASED: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_MASKS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    ALIGNMENT: tl.constexpr,  # It divides the number of pixels.
    SHARERS: tl.constexpr,  # Programs for each tile of pixels. As neighbours in the grid, they find it in cache.
) -> None:
    WORDS: tl.constexpr = BLOCK_PIXELS // 32
    image, pixels = tl.program_id(1), heights[0] * widths[0] // ALIGNMENT * ALIGNMENT
    words, tile = (pixels + 31) // 32, tl.program_id(0) // SHARERS
    pixel = tile * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    word = tile * WORDS + tl.arange(0, WORDS)[None, :]
    y, x = (pixel // widths[0])[None, :], (pixel % widths[0])[None, :]
    listed += image * (N + 1)
    total = tl.load(listed)
    first = tl.program_id(0) % SHARERS * BLOCK_MASKS
    while first < total:
        at = first + tl.arange(0, BLOCK_MASKS)
        number = tl.load(listed + 1 + at, at < total, -1)
        soft = soft_masks(
            maps,
            heights,
            widths,
            weights,
            image,
            number,
            pixel,
            pixels,
            N,
            KIND,
            ENDS,
            CHANNELS,
            SHARED_KERNELS,
            BIASED,
            BLOCK_CHANNELS,
        )
        inside, mask = soft > MASK_THRESHOLD, image * N + number
        packed = tl.sum(tl.reshape(inside.to(tl.int32) << (pixel % 32)[None, :], (BLOCK_MASKS, WORDS, 32)), 2)
        tl.store(bits + mask.to(tl.int64)[:, None] * words + word, packed, (at < total)[:, None] & (word < words))
        area = tl.sum(_count_bits(packed), 1)
        if tl.max(area, 0) > 0:  # Most tiles of most masks are empty.
            extent, some = extents + 5 * mask, area > 0
            tl.atomic_add(
                sums + mask, (tl.sum(tl.where(inside, soft, 0.0), 1) * _UNIT).to(tl.int64), some, sem="relaxed"
            )
            tl.atomic_add(extent, area, some, sem="relaxed")
            tl.atomic_min(extent + 1, tl.min(tl.where(inside, x, _FAR), 1), some, sem="relaxed")
            tl.atomic_min(extent + 2, tl.min(tl.where(inside, y, _FAR), 1), some, sem="relaxed")
            tl.atomic_max(extent + 3, tl.max(tl.where(inside, x + 1, 0), 1), some, sem="relaxed")
            tl.atomic_max(extent + 4, tl.max(tl.where(inside, y + 1, 0), 1), some, sem="relaxed")
        first += SHARERS * BLOCK_MASKS


@triton.jit
def _count_bits(word: tl.tensor) -> tl.tensor:
    """The compiler knows this sequence, and emits one instruction for it."""
    v = word.to(tl.uint32, bitcast=True)
    v -= (v >> 1) & 0x55555555
    v = (v & 0x33333333) + ((v >> 2) & 0x33333333)
    return ((((v + (v >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def rescore(
    scores: tl.tensor,
    extents: tl.tensor,
    sums: tl.tensor,
    rescored: tl.tensor,  # [B, N x CLASSES]: score x maskness, or -1 for a pair that is no candidate
    alive: tl.tensor,  # [B]: how many are
    N: tl.constexpr,
    CLASSES: tl.constexpr,
    SCORE_THRESHOLD: tl.constexpr,
    MIN_AREAS: tl.constexpr,  # Runs of a number of masks and an area, flattened.
    BLOCK: tl.constexpr,
) -> None:
    image, pair = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    place = image.to(tl.int64) * (N * CLASSES) + pair
    score = tl.load(scores + place, pair < N * CLASSES, 0.0)
    above, mask = score > SCORE_THRESHOLD, image * N + pair // CLASSES
    rest, least = pair // CLASSES, tl.zeros((BLOCK,), tl.int32)
    for run in tl.static_range(len(MIN_AREAS) // 2):
        least = tl.where(rest >= 0, MIN_AREAS[2 * run + 1], least)
        rest -= MIN_AREAS[2 * run]
    area = tl.load(extents + 5 * mask, above, 0)
    maskness = tl.div_rn(tl.load(sums + mask, above, 0).to(tl.float32) / _UNIT, area.to(tl.float32))
    tl.store(rescored + place, tl.where(area > least, score * maskness, -1.0), pair < N * CLASSES)
    tl.atomic_add(alive + image, tl.sum((area > least).to(tl.int32), 0), sem="relaxed")


@triton.jit
def rank_candidates(
    found: tl.tensor,
    candidates: tl.tensor,
    capacity: tl.tensor,
    ranked: tl.tensor,  # [B, TOP] pairs, best first
    keys: tl.tensor,  # [B, TOP], whose indices are ranks
    largest: tl.tensor,  # [B, TOP], cleared here
    TOP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    image = tl.program_id(1)
    total = tl.load(found + image)
    start = tl.program_id(0) * BLOCK
    while start < total:
        key, rank, top = rank_block(candidates + image * capacity, start, total, TOP, BLOCK)
        tl.store(ranked + image * TOP + rank, key_index(key), top)
        tl.store(keys + image * TOP + rank, pack_key(key_score(key), rank), top)
        tl.store(largest + image * TOP + rank, 0, top)
        start += tl.num_programs(0) * BLOCK


@triton.jit
def mask_overlaps(
    bits: tl.tensor,
    words: tl.tensor,
    width: tl.tensor,
    extents: tl.tensor,
    ranked: tl.tensor,
    alive: tl.tensor,
    overlaps: tl.tensor,  # [B, TOP, TOP]: [j, i] is the IoU of j with a better i. If GREEDY, the matrix of `sweep`.
    largest: tl.tensor,  # [B, TOP]: the bits of each row's largest, which order as integers do
    N: tl.constexpr,
    CLASSES: tl.constexpr,
    TOP: tl.constexpr,
    GREEDY: tl.constexpr,
    IOU_THRESHOLD: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
) -> None:
    """One mask against 32 better ones. Only those of its class whose bounds meet its own are read, in shared rows."""
    row, group, image = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if (row < tl.load(alive + image)) & (32 * group <= row):
        better = 32 * group + tl.arange(0, 32)
        pair, pairs = tl.load(ranked + image * TOP + row), tl.load(ranked + image * TOP + better, better < row, 0)
        mask, rivals = image * N + pair // CLASSES, image * N + pairs // CLASSES
        own, theirs = extents + 5 * mask, extents + 5 * rivals
        top, bottom = (
            tl.maximum(tl.load(theirs + 2), tl.load(own + 2)),
            tl.minimum(tl.load(theirs + 4), tl.load(own + 4)),
        )
        meets = (better < row) & (pairs % CLASSES == pair % CLASSES) & (top < bottom)
        meets &= tl.maximum(tl.load(theirs + 1), tl.load(own + 1)) < tl.minimum(tl.load(theirs + 3), tl.load(own + 3))
        starts = tl.where(meets, tl.where(meets, top, 0) * width // 32, _FAR)
        stops = tl.where(meets, tl.cdiv(bottom * width, 32), 0)

        counts = tl.zeros((32, BLOCK_WORDS), tl.int32)
        start, stop = tl.min(starts, 0), tl.max(stops, 0)
        while start < stop:
            word = start + tl.arange(0, BLOCK_WORDS)[None, :]
            mine = tl.load(bits + mask.to(tl.int64) * words + word, word < stop, 0)
            needed = (word >= starts[:, None]) & (word < stops[:, None])
            counts += _count_bits(tl.load(bits + rivals.to(tl.int64)[:, None] * words + word, needed, 0) & mine)
            start += BLOCK_WORDS
        shared = tl.sum(counts, 1)
        iou = tl.div_rn(shared.to(tl.float32), (tl.load(own) + tl.load(theirs) - shared).to(tl.float32))
        if GREEDY:
            beaten = tl.sum((iou > IOU_THRESHOLD).to(tl.int32) << tl.arange(0, 32), 0)
            tl.store(overlaps + (image * tl.num_programs(1) + group) * TOP + row, beaten)
        else:
            tl.store(overlaps + (image * TOP + row).to(tl.int64) * TOP + better, iou, better < row)
            tl.atomic_max(largest + image * TOP + row, tl.max(iou.to(tl.int32, bitcast=True), 0), sem="relaxed")


@triton.jit
def decay_scores(
    keys: tl.tensor,
    alive: tl.tensor,
    overlaps: tl.tensor,
    largest: tl.tensor,
    kept: tl.tensor,  # [B, TOP] keys with the new scores, in the old order
    kept_counts: tl.tensor,  # [B]
    TOP: tl.constexpr,
    LINEAR: tl.constexpr,
    SIGMA: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, image = tl.program_id(0), tl.program_id(1)
    total = tl.minimum(tl.load(alive + image), TOP)
    tl.store(kept_counts + image, total, row == 0)
    if row < total:
        better = tl.arange(0, BLOCK)
        iou = tl.load(overlaps + (image * TOP + row).to(tl.int64) * TOP + better, better < row, 0.0)
        own = tl.load(largest + image * TOP + better, better < row, 0).to(tl.float32, bitcast=True)
        if LINEAR:
            decay = tl.min(tl.where(own < 1, tl.div_rn(1 - iou, 1 - own), 1.0), 0)
        else:
            decay = tl.exp(SIGMA * tl.min(own * own - iou * iou, 0))
        tl.store(kept + image * TOP + row, pack_key(key_score(tl.load(keys + image * TOP + row)) * decay, row))


@triton.jit
def write_detections(
    kept: tl.tensor,
    kept_counts: tl.tensor,
    ranked: tl.tensor,
    extents: tl.tensor,
    winners: tl.tensor,  # [B, K]: each result's mask, or -1
    out_count: tl.tensor,
    out_boxes: tl.tensor,
    out_scores: tl.tensor,
    out_labels: tl.tensor,
    N: tl.constexpr,
    CLASSES: tl.constexpr,
    TOP: tl.constexpr,
    K: tl.constexpr,
    MIN_SCORE: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Every row of the outputs is written once: by the key of that rank, or else by the lane of that number."""
    image, at = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    kept += image * TOP
    total = tl.load(kept_counts + image)
    key = tl.load(kept + at, at < total, NO_KEY)
    row = tl.where(at < total, count_greater(key, kept, total), at)
    real = (at < total) & (key_score(key) >= MIN_SCORE)
    pair = tl.load(ranked + image * TOP + key_index(key), real, 0)
    extent, place = extents + 5 * (image * N + pair // CLASSES), image * K + row
    x1, y1 = tl.load(extent + 1, real, 0).to(tl.float32), tl.load(extent + 2, real, 0).to(tl.float32)
    x2, y2 = tl.load(extent + 3, real, 0).to(tl.float32), tl.load(extent + 4, real, 0).to(tl.float32)
    store_boxes(out_boxes, place, (x1 * STRIDE, y1 * STRIDE, x2 * STRIDE, y2 * STRIDE), row < K)
    tl.store(out_scores + place, tl.where(real, key_score(key), 0.0), row < K)
    tl.store(out_labels + place, pair % CLASSES, row < K)
    tl.store(winners + place, tl.where(real, pair // CLASSES, -1), row < K)
    if tl.program_id(0) == 0:
        floor = pack_key(tl.full((1,), MIN_SCORE, tl.float32), tl.full((1,), _FAR, tl.int32)) - 1
        tl.store(out_count + image, tl.minimum(tl.sum(count_greater(floor, kept, total), 0), K))


@triton.jit
def write_masks(
    maps: tl.tuple,
    heights: tl.tuple,
    widths: tl.tuple,
    weights: tl.tuple,
    winners: tl.tensor,
    out_masks: tl.tensor,  # [B, K, h, w]
    N: tl.constexpr,
    K: tl.constexpr,
    KIND: tl.constexpr,
    ENDS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SHARED_KERNELS: tl.constexpr,
    BIASED: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_MASKS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    SHARERS: tl.constexpr,  # They cover K.
) -> None:
    image, row = tl.program_id(1), tl.program_id(0) % SHARERS * BLOCK_MASKS + tl.arange(0, BLOCK_MASKS)
    pixel = tl.program_id(0) // SHARERS * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    pixels = heights[0] * widths[0] // ALIGNMENT * ALIGNMENT
    number = tl.load(winners + image * K + row, row < K, -1)
    soft = soft_masks(
        maps,
        heights,
        widths,
        weights,
        image,
        number,
        pixel,
        pixels,
        N,
        KIND,
        ENDS,
        CHANNELS,
        SHARED_KERNELS,
        BIASED,
        BLOCK_CHANNELS,
    )
    place = (image * K + row).to(tl.int64)[:, None] * pixels + pixel[None, :]
    tl.store(out_masks + place, soft, (row < K)[:, None] & (pixel < pixels)[None, :])
