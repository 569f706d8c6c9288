"""Greedy NMS within segments, then each image's best K: the common end of proposals and detections.

A segment is a pyramid level or a class. A box is suppressed if its IoU with a kept box of its segment is
above the threshold. Equal scores are ordered by index.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from deploycc.errors import InputError
from deploycc.ops.body import Body, Value
from deploycc.plans.builder import Buffer, PlanBuilder, Spec, ceil_div, power_of_two

if TYPE_CHECKING:
    from torch import Tensor

NMS_KERNELS = "deploycc.kernels.nms"
TENSORRT_MAX_TOP_K = 3840
MAX_ROWS = 8192  # One thread block holds a class's boxes in its registers.
TORCHVISION_SHIFT_LIMIT = 1000  # The most boxes that its `batched_nms` shifts by class, on the CPU.
DEAD = -math.inf  # In ONNX bodies, the score of a box that is out of the running.


def detection_specs(batch: Any, k: int) -> list[Spec]:
    """count, boxes, scores and labels."""
    rows = (batch, k)
    return [Spec("int32", (batch, 1)), Spec("float32", (*rows, 4)), Spec("float32", rows), Spec("int32", rows)]


def fp32_threshold(threshold: float) -> float:
    """torchvision compares an FP32 IoU with an FP64 threshold. This FP32 value decides every IoU alike."""
    nearest = np.float32(threshold)
    return float(nearest if float(nearest) <= threshold else np.nextafter(nearest, np.float32(-1)))


def best_after_nms(boxes: Tensor, scores: Tensor, segments: Tensor, threshold: float, k: int) -> Tensor:
    """The indices of one image's best `k` surviving boxes, best first."""
    import torch
    from torchvision.ops import nms

    kept = torch.zeros_like(scores, dtype=torch.bool)
    for segment in segments.unique():
        members = torch.where(segments == segment)[0]
        kept[members[nms(boxes[members], scores[members], threshold)]] = True
    survivors = torch.where(kept)[0]
    return survivors[scores[survivors].argsort(descending=True, stable=True)[:k]]


def pad_results(images: Sequence[Sequence[Tensor]], k: int) -> list[Tensor]:
    """From each image's results, such as boxes and scores: count [B, 1], then each padded to [B, k, ...]."""
    import torch

    def pad(rows: Tensor) -> Tensor:
        return torch.cat([rows, rows.new_zeros(k - len(rows), *rows.shape[1:])])

    count = images[0][0].new_tensor([[len(results[0])] for results in images], dtype=torch.int32)
    return [count, *(torch.stack([*map(pad, column)]) for column in zip(*images, strict=True))]


def top_k_body(g: Body, scores: Value, k: int) -> list[Value]:
    """Values and indices of the best `k` of each row of [B, n]. Past n, values are DEAD and indices n - 1."""
    if g.static and k > TENSORRT_MAX_TOP_K:
        raise InputError(f"TensorRT's TopK takes at most {TENSORRT_MAX_TOP_K} results, and the model needs {k}")
    filler = g.Expand(DEAD, g.shape(scores.size(0), k))
    values, indices = g.TopK(g.Concat(scores, filler, axis=1), [k], outputs=2)
    return [values, g.Min(indices, scores.size(1) - 1)]


def best_body(g: Body, boxes: Value, scores: Value, k: int) -> list[Value]:
    """From boxes [B, n, 4] and scores [B, n]: count, boxes, scores, and indices, the last not padded."""
    best, indices = top_k_body(g, scores, k)
    real = best > DEAD
    chosen = g.GatherElements(boxes, g.Expand(indices.unsqueeze(2), [1, 1, 4]), axis=1)
    count = g.ReduceSum(real.to("int32"), [1])
    return [count, g.Where(real.unsqueeze(2), chosen, 0.0), g.Where(real, best, 0.0), indices]


def nms_body(g: Body, boxes: Value, scores: Value, threshold: float, k: int, *, ordered: bool) -> Value:
    """Boxes [S, n, 4] and scores [S, n] -> the scores, DEAD where suppressed.

    A segment may stop after keeping `k`. `ordered` says that each is sorted, best first.
    """
    threshold = fp32_threshold(threshold)
    if g.static:
        keep = (_fixed_point if ordered else _one_by_one)(g, boxes, scores, threshold, k)
        return g.Where(keep, scores, DEAD)
    lowest = float(np.finfo(np.float32).min)
    selected = g.NonMaxSuppression(boxes, scores.unsqueeze(1), [k], [threshold], [lowest])
    places = g.Gather(selected, [0, 2], axis=1)
    return g.ScatterND(g.Expand(DEAD, g.Shape(scores)), places, g.GatherND(scores, places))


def _overlaps(g: Body, a: Value, b: Value, threshold: float) -> Value:
    """[S, m, 4] and [S, n, 4] -> [S, m, n]."""
    ax1, ay1, ax2, ay2 = (a.slice(2, i, i + 1) for i in range(4))
    bx1, by1, bx2, by2 = (g.Transpose(b.slice(2, i, i + 1), perm=[0, 2, 1]) for i in range(4))
    shared = g.Relu(g.Min(ax2, bx2) - g.Max(ax1, bx1)) * g.Relu(g.Min(ay2, by2) - g.Max(ay1, by1))
    return shared / ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared) > threshold


def _fixed_point(g: Body, boxes: Value, scores: Value, threshold: float, _k: int) -> Value:
    place = g.arange(scores.size(1))
    beaten_by = (_overlaps(g, boxes, boxes, threshold) & (place < place.unsqueeze(1))).to("float32")
    return settle_body(g, beaten_by, scores > DEAD)


def settle_body(g: Body, beaten_by: Value, alive: Value) -> Value:
    """Which of the `alive` [S, n] greedy NMS keeps, given beaten_by [S, n, n]: 1 where a better one overlaps."""
    alive = alive.to("float32")

    def settle(_round: Value, keep: Value) -> tuple[Value, list[Value]]:
        settled = g.Where(g.ReduceMax(beaten_by * keep.unsqueeze(1), [2], keepdims=0) > 0.0, 0.0, alive)
        return g.any(g.Abs(settled - keep) > 0.0), [settled]

    (keep,) = g.loop(g.Squeeze(alive.size(1), [0]), [(alive, "float32")], settle)
    return keep > 0.0


def _one_by_one(g: Body, boxes: Value, scores: Value, threshold: float, k: int) -> Value:
    place = g.arange(scores.size(1))

    def take_best(_round: Value, left: Value, keep: Value) -> tuple[Value, list[Value]]:
        best = g.ArgMax(left, axis=1)
        taken = g.Equal(place, best) & (left > DEAD)
        winner = g.GatherElements(boxes, g.Expand(best.unsqueeze(2), [1, 1, 4]), axis=1)
        left = g.Where(taken | g.Squeeze(_overlaps(g, winner, boxes, threshold), [1]), DEAD, left)
        return g.any(left > DEAD), [left, g.Where(taken, 1.0, keep)]

    nothing = g.Expand(0.0, g.Shape(scores))
    return g.loop(k, [(scores, "float32"), (nothing, "float32")], take_best)[1] > 0.0


class Sweep:
    """The launch that settles greedy NMS on a bit matrix, for segments of `k` keys that are sorted best first."""

    _BLOCKS = (256, 128, 512)

    def __init__(self, plan: PlanBuilder, batch: Any, segments: int, k: int) -> None:
        self._plan = plan
        self._bits = plan.scratch("int32", batch, segments, (k + max(self._BLOCKS)) // 32)
        self.kept, self.counts = plan.scratch("int64", batch, segments, k), plan.scratch("int32", batch, segments)

    def launch(self, keys: Buffer, found: Buffer, matrix: Buffer, enough: int) -> None:
        """A segment may stop once it has kept `enough`."""
        (batch, segments, k), source = self.kept.shape, f"{NMS_KERNELS}:sweep"
        self._plan.launch(
            source,
            (batch * segments,),
            warps=8,
            keys=keys,
            found=found,
            matrix=matrix,
            kept_bits=self._bits,
            kept=self.kept,
            kept_counts=self.counts,
            K=k,
            ENOUGH=enough,
            **self._plan.tile(source, BLOCK=self._BLOCKS),
        )


def launch_merge(
    plan: PlanBuilder,
    kept: Buffer,
    counts: Buffer,
    boxes: Buffer | None,
    outputs: Sequence[Buffer],
    classes: int = 0,
) -> None:
    """Merge kept [B, segments, length] into `outputs`: count, boxes, scores and, with `classes`, labels.

    With no `boxes`, the second output takes each result's row.
    """
    batch, segments, length = kept.shape
    k = outputs[1].shape[1]
    block_segments = min(power_of_two(segments), 128)
    source = f"{NMS_KERNELS}:merge_segments"
    block = max(4, min(256, plan.tile(source, searches=(1024, 512, 2048))["searches"] // block_segments))
    plan.launch(
        source,
        (ceil_div(max(length, k), block), segments, batch),
        kept=kept,
        kept_counts=counts,
        boxes=boxes or kept,
        out_count=outputs[0],
        out_boxes=outputs[1],
        out_scores=outputs[2],
        out_labels=outputs[-1],
        SEGMENTS=segments,
        LENGTH=length,
        BOXES=boxes.shape[1] if boxes else 0,
        CLASSES=classes,
        K=k,
        SEARCH_STEPS=length.bit_length(),
        BLOCK=block,
        BLOCK_SEGMENTS=block_segments,
    )
