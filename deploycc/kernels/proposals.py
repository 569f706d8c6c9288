"""Rank the best anchors that kernels/top_k.py gathered, and decode them into boxes."""

import triton
import triton.language as tl

from deploycc.kernels.common import (
    NO_KEY,
    decode_boxes,
    key_index,
    key_score,
    pack_key,
    pick,
    store_boxes,
)
from deploycc.kernels.top_k import open_segment, rank_block


@triton.jit
def rank_and_decode(
    heads: tl.tuple,
    heights: tl.tuple,
    widths: tl.tuple,
    pitch: tl.tensor,
    canvas_height: tl.tensor,
    canvas_width: tl.tensor,
    image_sizes: tl.tensor,
    found: tl.tensor,
    candidates: tl.tensor,
    capacity: tl.tensor,
    keys: tl.tensor,  # [S, K], best first; NO_KEY where a box is dropped. Indices count an image's rows.
    boxes: tl.tensor,  # [S, K, 4]
    A: tl.constexpr,
    K: tl.constexpr,
    CELL_ANCHORS: tl.constexpr,  # [levels, A, 4], flattened
    STRIDES: tl.constexpr,  # By level; zeros if they follow from the sizes.
    MIN_SCORE: tl.constexpr,
    WEIGHTS: tl.constexpr,
    GROWTH: tl.constexpr,
    MIN_SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    segment = tl.program_id(1)
    image, level = segment // len(heads), segment % len(heads)
    head, _anchors = open_segment(heads, heights, widths, pitch, A)
    width = pick(widths, level)
    stride_x, stride_y = canvas_width // width, canvas_height // pick(heights, level)
    if STRIDES[0] > 0:
        for i in tl.static_range(len(heads)):
            stride_x = tl.where(level == i, STRIDES[i], stride_x)
        stride_y = stride_x
    candidates += segment * capacity
    total = tl.load(found + segment)
    start = tl.program_id(0) * BLOCK
    while start < total:
        key, rank, top = rank_block(candidates, start, total, K, BLOCK)
        cell, shape = key_index(key) // A, key_index(key) % A

        x1 = tl.zeros((BLOCK,), tl.float32)
        y1, x2, y2 = x1, x1, x1
        for each in tl.static_range(len(heads)):
            if level == each:
                for i in tl.static_range(each * A, (each + 1) * A):
                    this = shape == i % A
                    x1, y1 = tl.where(this, CELL_ANCHORS[4 * i], x1), tl.where(this, CELL_ANCHORS[4 * i + 1], y1)
                    x2, y2 = tl.where(this, CELL_ANCHORS[4 * i + 2], x2), tl.where(this, CELL_ANCHORS[4 * i + 3], y2)
        x, y = (cell % width * stride_x).to(tl.float32), (cell // width * stride_y).to(tl.float32)
        deltas = head[0] + cell * head[1] + (A + 4 * shape) * head[2]
        delta = (
            tl.load(deltas, top, 0.0).to(tl.float32),
            tl.load(deltas + head[2], top, 0.0).to(tl.float32),
            tl.load(deltas + 2 * head[2], top, 0.0).to(tl.float32),
            tl.load(deltas + 3 * head[2], top, 0.0).to(tl.float32),
        )
        anchor = (x + x1, y + y1, x + x2, y + y2)
        box, usable = decode_boxes(anchor, delta, image_sizes + 2 * image, WEIGHTS, GROWTH, MIN_SIDE)
        logit = key_score(key)
        usable &= 1 / (1 + tl.exp(-logit)) >= MIN_SCORE
        tl.store(keys + segment * K + rank, tl.where(usable, pack_key(logit, level * K + rank), NO_KEY), top)
        store_boxes(boxes, segment * K + rank, box, top)
        start += tl.num_programs(0) * BLOCK
