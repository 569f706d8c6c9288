"""The exact top K anchors of each pyramid level, in three launches for all levels and one that ranks them.

A *segment* is one level of one image. Its anchors are dealt round-robin into GROUPS >= K groups. The K-th
largest of the groups' maxima is a floor that at least K anchors reach, and typically fewer than 1.5 K do.
Those few are gathered and ranked by counting. If more reach it, they are all ranked too: nothing is capped.

A head is [B, 5A, H, W]: A logits, then four deltas for each of the A anchors of a cell. Anchors are numbered
by row, column and then place in the cell. `pitch` is the channel pitch, or 0 for the linear layout. A plain
list of values is a head with one anchor a cell and a pitch of 1.
"""

import triton
import triton.language as tl

from deploycc.kernels.common import NO_KEY, key_index, key_score, pack_key, pick


@triton.jit
def open_segment(heads: tl.tuple, heights: tl.tuple, widths: tl.tuple, pitch: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """This program's head, as its address, cell stride and channel stride, and its number of anchors."""
    image, level = tl.program_id(1) // len(heads), tl.program_id(1) % len(heads)
    cells = pick(heights, level) * pick(widths, level)
    start = pick(heads, level) + image.to(tl.int64) * cells * tl.where(pitch > 0, pitch, 5 * A)
    return (start, tl.maximum(pitch, 1), tl.where(pitch > 0, 1, cells)), cells * A


@triton.jit
def _anchor_keys(head: tl.tuple, anchor: tl.tensor, anchors: tl.tensor, A: tl.constexpr) -> tl.tensor:
    logit = tl.load(head[0] + anchor // A * head[1] + anchor % A * head[2], anchor < anchors, 0.0)
    return tl.where(anchor < anchors, pack_key(logit.to(tl.float32), anchor), NO_KEY)


@triton.jit
def count_greater(key: tl.tensor, keys: tl.tensor, total: tl.tensor) -> tl.tensor:
    """For each `key`, how many of `keys[:total]` beat it."""
    CHUNK: tl.constexpr = 256
    greater = tl.full((key.shape[0], CHUNK), 0, tl.int32)
    start = 0
    while start < total:
        at = start + tl.arange(0, CHUNK)
        greater += (tl.load(keys + at, at < total, NO_KEY)[None, :] > key[:, None]).to(tl.int32)
        start += CHUNK
    return tl.sum(greater, 1)


@triton.jit
def group_maxima(
    heads: tl.tuple,
    heights: tl.tuple,
    widths: tl.tuple,
    pitch: tl.tensor,
    maxima: tl.tensor,  # [S, GROUPS] keys
    floors: tl.tensor,  # [S] keys, cleared here
    found: tl.tensor,  # [S], cleared here
    A: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,  # Loads in flight for each group.
) -> None:
    segment = tl.program_id(1)
    head, anchors = open_segment(heads, heights, widths, pitch, A)
    group = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    best = tl.full((DEPTH, BLOCK), NO_KEY, tl.int64)
    start = 0
    while start < anchors:
        anchor = start + tl.arange(0, DEPTH)[:, None] * GROUPS + group[None, :]
        best = tl.maximum(best, _anchor_keys(head, anchor, anchors, A))
        start += DEPTH * GROUPS
    tl.store(maxima + segment * GROUPS + group, tl.max(best, 0))
    if tl.program_id(0) == 0:
        tl.store(floors + segment, 0)  # Stays 0, letting every anchor through, if there are fewer than K.
        tl.store(found + segment, 0)


@triton.jit
def find_floor(
    maxima: tl.tensor, floors: tl.tensor, K: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    segment = tl.program_id(1)
    maxima += segment * GROUPS
    key = tl.load(maxima + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    floor = tl.max(tl.where(count_greater(key, maxima, GROUPS) == K - 1, key, NO_KEY), 0)
    tl.store(floors + segment, floor, floor != NO_KEY)


@triton.jit
def gather_candidates(
    heads: tl.tuple,
    heights: tl.tuple,
    widths: tl.tuple,
    pitch: tl.tensor,
    floors: tl.tensor,
    found: tl.tensor,
    candidates: tl.tensor,  # [S, capacity] keys
    capacity: tl.tensor,  # K whole groups: only those have an anchor that reaches the floor.
    A: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    segment = tl.program_id(1)
    head, anchors = open_segment(heads, heights, widths, pitch, A)
    if tl.program_id(0) * BLOCK < anchors:
        key = _anchor_keys(head, tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), anchors, A)
        chosen = (key >= tl.load(floors + segment)).to(tl.int32)
        # The order of this list varies from run to run. The ranks taken from it do not.
        start = tl.atomic_add(found + segment, tl.sum(chosen, 0), sem="relaxed")
        tl.store(candidates + segment * capacity + start + tl.cumsum(chosen, 0) - 1, key, chosen > 0)


@triton.jit
def rank_block(
    candidates: tl.tensor, start: tl.tensor, total: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """The BLOCK keys from `start`, the rank of each among all `total`, and whether it is in the top K."""
    at = start + tl.arange(0, BLOCK)
    key = tl.load(candidates + at, at < total, NO_KEY)
    rank = count_greater(key, candidates, total)
    return key, rank, (at < total) & (rank < K)


@triton.jit
def write_top(
    lengths: tl.tuple,
    found: tl.tensor,
    candidates: tl.tensor,
    capacity: tl.tensor,
    values: tl.tensor,  # [S, K]
    indices: tl.tensor,  # [S, K], along an image's levels joined end to end
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    segment = tl.program_id(1)
    before = 0
    for level in tl.static_range(len(lengths)):
        before += tl.where(level < segment % len(lengths), lengths[level], 0)
    total = tl.load(found + segment)
    start = tl.program_id(0) * BLOCK
    at = start + tl.arange(0, BLOCK)  # The grid covers K.
    tl.store(values + segment * K + at, -float("inf"), (at >= total) & (at < K))
    tl.store(indices + segment * K + at, 0, (at >= total) & (at < K))
    while start < total:
        key, rank, top = rank_block(candidates + segment * capacity, start, total, K, BLOCK)
        tl.store(values + segment * K + rank, key_score(key), top)
        tl.store(indices + segment * K + rank, before + key_index(key), top)
        start += tl.num_programs(0) * BLOCK
