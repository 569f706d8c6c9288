"""The panoptic merge. deploycc/ops/panoptic_merge.py defines leaders, owners and cells.

The map of owners is written where the result goes, and renumbered in place. The only atomics are on integers, so
the order in which blocks run changes nothing.
"""

import triton
import triton.language as tl

from deploycc.kernels.common import key_score, pack_key, store_boxes

NOBODY = tl.constexpr(-1)
TALLY = tl.constexpr(5)  # A leader's area, then the least x and y and the greatest x and y of its pixels.
_FAR = tl.constexpr(0x7FFFFFFF)
_NEVER = tl.constexpr(float("-inf"))


@triton.jit
def classify_slots(
    class_logits: tl.tensor,  # [B, K, CLASSES + 1], void last
    scores: tl.tensor,  # [B, K]: the probability of the best class other than void
    classes: tl.tensor,  # [B, K]
    K: tl.constexpr,
    CLASSES: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    slot, column = tl.program_id(0) * BLOCK_SLOTS + tl.arange(0, BLOCK_SLOTS), tl.arange(0, BLOCK_CLASSES)[None, :]
    row = tl.program_id(1) * K + slot
    inside = (slot < K)[:, None] & (column <= CLASSES)
    logits = tl.load(class_logits + row[:, None] * (CLASSES + 1) + column, inside, _NEVER).to(tl.float32)
    powers = tl.exp(logits - tl.max(logits, 1)[:, None])
    best, index = tl.max(tl.where(column < CLASSES, powers, -1.0), 1, return_indices=True)
    tl.store(scores + row, tl.div_rn(best, tl.sum(powers, 1)), slot < K)
    tl.store(classes + row, index, slot < K)


@triton.jit
def choose_leaders(
    scores: tl.tensor,
    classes: tl.tensor,
    leaders: tl.tensor,  # [B, K]; NOBODY for a rejected slot
    tallies: tl.tensor,  # [B, K, TALLY], cleared here
    THINGS: tl.constexpr,
    THRESHOLD: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, slot, rival = tl.program_id(1) * K, tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_K)
    row, real = first + slot, slot < K
    accepted, kind = tl.load(scores + row, real, -1.0) >= THRESHOLD, tl.load(classes + row, real, 0)
    theirs = tl.load(scores + first + rival, rival < K, -1.0)[None, :]
    kin = (kind[:, None] == tl.load(classes + first + rival, rival < K, 0)[None, :]) & (theirs >= THRESHOLD)
    best_kin = tl.argmax(tl.where(kin, theirs, -1.0), 1)
    tl.store(leaders + row, tl.where(accepted, tl.where(kind < THINGS, slot, best_kin), NOBODY), real)
    for field in tl.static_range(TALLY):
        tl.store(tallies + row * TALLY + field, _FAR if field == 1 or field == 2 else 0, real)


@triton.jit
def assign_pixels(
    mask_logits: tl.tensor,  # [B, h, w, K]
    leaders: tl.tensor,
    owners: tl.tensor,  # [B, H, W]
    h: tl.tensor,
    w: tl.tensor,
    STRIDE: tl.constexpr,
    THRESHOLD: tl.constexpr,
    BLOCK: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each of BLOCK cells loads its four corners once. Its pixels' logits exist only in registers."""
    image, cell = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    below, slot = tl.arange(0, STRIDE)[None, :], tl.arange(0, BLOCK_K)[None, None, :]
    y, x, real = cell // w, cell % w, cell < h * w
    right, down = tl.where(x < w - 1, K, 0)[:, :, None], tl.where(y < h - 1, w * K, 0)[:, :, None]
    corner = mask_logits + image.to(tl.int64) * h * w * K + cell[:, :, None] * K + slot
    inside = real[:, :, None] & (slot < K)
    a, b = tl.load(corner, inside, 0.0).to(tl.float32), tl.load(corner + right, inside, 0.0).to(tl.float32)
    c = tl.load(corner + down, inside, 0.0).to(tl.float32)
    d = tl.load(corner + down + right, inside, 0.0).to(tl.float32)
    leaders += image * K
    accepted = tl.load(leaders + slot, slot < K, NOBODY) != NOBODY
    height, width = (h - 1) * STRIDE + 1, (w - 1) * STRIDE + 1
    row, depth = y * STRIDE + below, below[:, :, None].to(tl.float32) * (1 / STRIDE)
    owners += (image.to(tl.int64) * height + row) * width + x * STRIDE
    for across in range(STRIDE):  # A column of each cell at a time: [BLOCK, STRIDE, BLOCK_K].
        above = a + (b - a) * (across * (1 / STRIDE))
        logits = above + (c + (d - c) * (across * (1 / STRIDE)) - above) * depth
        best, winner = tl.max(tl.where(accepted, logits, _NEVER), 2, return_indices=True)
        # One sum makes both tests: a rejected slot with a larger logit than `best` makes it infinite.
        gaps = logits - best[:, :, None]
        shares = tl.where(accepted, tl.exp(gaps), tl.where((gaps > 0) & (slot < K), -_NEVER, 0.0))
        won = tl.div_rn(1.0, tl.sum(shares, 2)) > THRESHOLD
        owner = tl.load(leaders + winner, won & (winner < K), NOBODY)
        tl.store(owners + across, owner, real & (row < height) & (x * STRIDE + across < width))


@triton.jit
def measure_segments(
    owners: tl.tensor,
    tallies: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A tile holds few owners. Taking them in turn costs five atomics for each, not for each pixel."""
    image = tl.program_id(2)
    x = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    y = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    left = tl.load(owners + (image.to(tl.int64) * height + y) * width + x, (x < width) & (y < height), NOBODY)
    owner = tl.max(left)
    while owner != NOBODY:
        owned, tally = left == owner, tallies + (image * K + owner) * TALLY
        tl.atomic_add(tally, tl.sum(owned.to(tl.int32)), sem="relaxed")
        tl.atomic_min(tally + 1, tl.min(tl.where(owned, x, _FAR)), sem="relaxed")
        tl.atomic_min(tally + 2, tl.min(tl.where(owned, y, _FAR)), sem="relaxed")
        tl.atomic_max(tally + 3, tl.max(tl.where(owned, x, 0)), sem="relaxed")
        tl.atomic_max(tally + 4, tl.max(tl.where(owned, y, 0)), sem="relaxed")
        left = tl.where(owned, NOBODY, left)
        owner = tl.max(left)


@triton.jit
def _standing(segments: tl.tuple, slot: tl.tensor, LIMITS: tl.constexpr, K: tl.constexpr) -> tl.tuple:
    """Whether a slot leads a segment that is large enough, its class, and its key. LIMITS: things, and both areas."""
    scores, classes, tallies = segments
    kind = tl.load(classes + slot, slot < K, 0)
    kept = tl.load(tallies + slot * TALLY, slot < K, 0) >= tl.where(kind < LIMITS[0], LIMITS[1], LIMITS[2])
    return kept, kind, pack_key(tl.load(scores + slot, kept, -1.0), slot)


@triton.jit
def rank_segments(
    scores: tl.tensor,
    classes: tl.tensor,
    tallies: tl.tensor,
    numbers: tl.tensor,  # [B, K]: a leader's row + 1, or 0 if its segment is too small
    out_count: tl.tensor,
    out_boxes: tl.tensor,
    out_scores: tl.tensor,
    out_labels: tl.tensor,
    LIMITS: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Slots that are not kept rank after those that are, and fill the padding rows with zeros."""
    image, slot = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at, real = image * K + slot, slot < K
    segments, tally = (scores + image * K, classes + image * K, tallies + image * K * TALLY), tallies + at * TALLY
    kept, kind, key = _standing(segments, slot, LIMITS, K)
    all_kept, _, rivals = _standing(segments, tl.arange(0, BLOCK_K), LIMITS, K)
    rank = tl.sum((rivals[None, :] > key[:, None]).to(tl.int32), 1)
    tl.store(numbers + at, tl.where(kept, rank + 1, 0), real)

    row = image * K + rank
    x1, y1 = tl.load(tally + 1, kept, 0).to(tl.float32), tl.load(tally + 2, kept, 0).to(tl.float32)
    x2, y2 = tl.load(tally + 3, kept, -1).to(tl.float32) + 1, tl.load(tally + 4, kept, -1).to(tl.float32) + 1
    store_boxes(out_boxes, row, (x1, y1, x2, y2), real)
    tl.store(out_scores + row, tl.where(kept, key_score(key), 0.0), real)
    tl.store(out_labels + row, tl.where(kept, kind + 1, 0), real)
    tl.store(out_count + image, tl.sum(all_kept.to(tl.int32), 0), tl.program_id(0) == 0)


@triton.jit
def number_pixels(
    numbers: tl.tensor,
    segments: tl.tensor,  # [B, pixels]: owners on entry
    pixels: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    image, pixel = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    places = segments + image.to(tl.int64) * pixels + pixel
    owner = tl.load(places, pixel < pixels, NOBODY)
    tl.store(places, tl.load(numbers + image * K + owner, owner != NOBODY, 0), pixel < pixels)
