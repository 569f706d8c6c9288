"""MaX-DeepLab's pixel-wise panoptic merge: from a class and a mask for each slot to one segment for each pixel.

A slot is accepted if its best class other than void is probable enough. Its leader is the slot that stands for its
segment: itself for a thing, and for stuff the best accepted slot of the class. A pixel's owner is the leader of
the slot that wins it, or NOBODY. A cell is the stride x stride pixels that lie between the same four mask logits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from deploycc.ops import suppression
from deploycc.ops.base import PluginOp
from deploycc.ops.body import Body, Value
from deploycc.plans.builder import Buffer, PlanBuilder, Spec, ceil_div, power_of_two

if TYPE_CHECKING:
    from torch import Tensor

MAX_SLOTS = 256  # A pixel's logits for all slots lie in one warp's registers.
MAX_CLASSES = 4095
NOBODY = -1
_KERNELS = "deploycc.kernels.panoptic"
_OUTCAST = -1e30  # Added to a rejected slot's logit, which then takes no part in the softmax.


class PanopticMerge(PluginOp):
    """class_logits [B, K, classes + 1] with void last, mask_logits [B, h, w, K]
    -> count [B, 1], boxes [B, K, 4], scores [B, K], labels [B, K], segments [B, H, W].

    Mask logits are upsampled bilinearly with aligned corners, to H = stride (h - 1) + 1 and likewise W. A pixel goes
    to the accepted slot with the largest logit, if its softmax among the accepted slots is above `pixel_threshold`
    and no rejected slot has a larger logit. Segments with too few pixels become void.

    There is one row for each segment, best first. A label is the class's index + 1, a box is the segment's tight
    bounds with the ends excluded, and `segments` holds the row + 1, or 0 for void. Ties go to the earlier slot.
    """

    things: int = Field(ge=0)  # The classes before this index have instances.
    stride: Literal[1, 2, 4, 8]  # A power of two makes the weights of the upsampling exact.
    class_threshold: float = Field(ge=0, le=1)  # A probability that equals it is accepted.
    pixel_threshold: float = Field(ge=0, le=1)
    thing_area: int = Field(ge=0)  # An area that equals it is kept.
    stuff_area: int = Field(ge=0)

    def half_inputs(self, inputs: int) -> range:
        return range(2)

    def outputs(self, *inputs: Spec | Buffer) -> list[Spec]:
        (batch, slots, _), (_, height, width, _) = (logits.shape for logits in inputs)
        sides = (side * self.stride + (1 - self.stride) for side in (height, width))
        return [*suppression.detection_specs(batch, slots), Spec("int32", (batch, *sides))]

    def reference(self, *inputs: Tensor) -> list[Tensor]:
        import torch

        rows, maps = [], []
        for class_logits, mask_logits in zip(*inputs, strict=True):
            scores, classes = class_logits.float().softmax(1)[:, :-1].max(1)
            accepted = scores >= self.class_threshold
            logits = self._upsample(self._upsample(mask_logits.float(), 1), 0)
            contest = logits + torch.where(accepted, 0.0, _OUTCAST)
            best, winners = contest.max(2)
            won = (best >= logits.amax(2)) & (contest.softmax(2).amax(2) > self.pixel_threshold)

            segments = torch.zeros_like(winners, dtype=torch.int32)
            leaders: list[int] = []
            boxes = []
            for slot in scores.argsort(descending=True, stable=True).tolist():
                thing = classes[slot] < self.things
                if not accepted[slot] or (not thing and classes[slot] in classes[leaders]):
                    continue
                mask = won & (winners == slot if thing else classes[winners] == classes[slot])
                if mask.sum() >= max(self.thing_area if thing else self.stuff_area, 1):
                    leaders.append(slot)
                    segments[mask] = len(leaders)
                    y, x = torch.where(mask)
                    boxes.append([int(x.min()), int(y.min()), int(x.max()) + 1, int(y.max()) + 1])
            rows.append((scores.new_tensor(boxes).view(-1, 4), scores[leaders], classes[leaders].int() + 1))
            maps.append(segments)
        return [*suppression.pad_results(rows, inputs[1].shape[3]), torch.stack(maps)]

    def _upsample(self, logits: Tensor, axis: int) -> Tensor:
        """One axis of [h, w, K]. Every form rounds as this does, which is how TensorFlow does."""
        import torch

        last = logits.shape[axis] - 1
        place = torch.arange(last * self.stride + 1, device=logits.device)
        near, far = (logits.index_select(axis, (place // self.stride + i).clamp_max(last)) for i in (0, 1))
        return near + (far - near) * (place % self.stride / self.stride).view(-1, *[1] * (2 - axis))

    def body(self, g: Body, *inputs: Value) -> list[Value]:
        class_logits, mask_logits = (value.to("float32") for value in inputs)
        probabilities = g.Softmax(class_logits).slice(2, 0, -1)
        scores, classes = g.ReduceMax(probabilities, [2], keepdims=0), g.ArgMax(probabilities, axis=2, keepdims=0)
        accepted, thing = scores >= self.class_threshold, classes < self.things
        k = scores.size(1)
        slot = g.arange(k)
        # In [B, K, K], the last axis runs over a slot's rivals.
        kin = g.Equal(classes.unsqueeze(2), classes.unsqueeze(1))
        best_kin = g.ArgMax(g.Where(kin & accepted.unsqueeze(1), scores.unsqueeze(1), -1.0), axis=2, keepdims=0)
        leaders = g.Where(thing, slot, best_kin)

        winners = self._winners_body(g, mask_logits, g.Where(accepted, 0.0, _OUTCAST))
        # A table's last entry serves NOBODY, whose pixels are counted as slot K's.
        owners = _look_up(g, g.Concat(leaders, g.Expand(k, g.shape(scores.size(0), 1)), axis=1), winners)
        by_column, by_row = (_histogram(g, owners, k, axis) for axis in (1, 2))
        limits = g.Where(thing, max(self.thing_area, 1), max(self.stuff_area, 1))
        kept = g.ReduceSum(by_row, [1], keepdims=0).to("int64") >= limits
        (x1, x2), (y1, y2) = _extent(g, by_column), _extent(g, by_row)

        mine, rival = scores.unsqueeze(2), scores.unsqueeze(1)
        ahead = kept.unsqueeze(1) & ((rival > mine) | (g.Equal(rival, mine) & (slot < slot.unsqueeze(1))))
        numbers = g.Where(kept, g.ReduceSum(ahead.to("int32"), [2], keepdims=0) + np.int32(1), np.int32(0))
        holds = g.Equal(numbers.unsqueeze(1), (slot + 1).to("int32").unsqueeze(1))  # [B, row, slot]

        def in_rows(values: Value) -> Value:
            return g.ReduceMax(g.Where(holds, values.unsqueeze(1), 0.0), [2], keepdims=0)

        return [
            g.ReduceSum(kept.to("int32"), [1]),
            g.Concat(*(in_rows(side).unsqueeze(2) for side in (x1, y1, x2, y2)), axis=2),
            in_rows(scores),
            in_rows(classes.to("float32") + 1.0).to("int32"),
            _look_up(g, g.Pad(numbers, [0, 0, 0, 1]), owners),
        ]

    def _contest(self, g: Body, logits: Value, handicaps: Value) -> Value:
        """[..., K] -> [...]: the slot that wins each pixel, or NOBODY."""
        contest = logits + handicaps
        best, largest, confidence = (g.ReduceMax(x, [-1], keepdims=0) for x in (contest, logits, g.Softmax(contest)))
        won = (best >= largest) & (confidence > self.pixel_threshold)
        return g.Where(won, g.ArgMax(contest, axis=-1, keepdims=0), NOBODY)

    def _winners_body(self, g: Body, mask_logits: Value, handicaps: Value) -> Value:
        """[B, H, W]. Only one row of each cell is upsampled at a time, and on a CPU only in cells on a boundary."""
        batch, h, w, k = (mask_logits.size(axis) for axis in range(4))
        cells, logits, stride = g.arange(batch * h * w), mask_logits.reshape(-1, k), self.stride
        right = (cells - cells // w * w < w - 1).to("int64")
        down = (cells // w - cells // (h * w) * h < h - 1).to("int64") * w
        corners = [cells, cells + right, cells + down, cells + down + right]
        if not g.static:
            # Logits are linear between the corners, and a log-softmax is concave. So a slot that wins all four
            # corners wins the cell, and a rejected slot that is on top at all four voids it.
            known = self._contest(g, mask_logits, handicaps.unsqueeze(1, 2)).reshape(-1)
            top = g.ArgMax(logits, axis=1, keepdims=0)
            voids = (known < 0) & (g.Gather(handicaps.reshape(-1), cells // (h * w) * k + top) < 0.0)
            verdicts = g.Where(voids, top + k, known)
            settled = verdicts >= 0
            for corner in corners[1:]:
                settled &= g.Equal(g.Gather(verdicts, corner), verdicts)
            settled &= cells > 0  # No operator then has to cope with an empty tensor.
            corners = [g.Compress(corner, g.Not(settled)) for corner in corners]

        a, b, c, d = (g.Gather(logits, corner).unsqueeze(1) for corner in corners)
        handicaps = g.Gather(handicaps, corners[0] // (h * w)).unsqueeze(1)
        weights = np.arange(stride, dtype=np.float32) / stride
        above = a + (b - a) * weights[:, None]  # [cells, stride, K]
        slope = c + (d - c) * weights[:, None] - above
        rows = (self._contest(g, above + slope * weight if weight else above, handicaps) for weight in weights)
        winners = g.Concat(*rows, axis=1)
        if not g.static:
            winners = g.ScatterND(g.Expand(known.unsqueeze(1), [1, stride**2]), corners[0].unsqueeze(1), winners)
        canvas = g.Transpose(winners.reshape(-1, w, stride, stride), perm=[0, 2, 1, 3]).reshape(batch, h * stride, -1)
        return g.Slice(canvas, [0, 0], g.shape(h, w) * stride - (stride - 1), [1, 2])

    def launches(self, plan: PlanBuilder, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        class_logits, mask_logits = inputs
        count, boxes, scores, labels, segments = outputs
        (batch, k, _), (_, h, w, _), (_, height, width) = class_logits.shape, mask_logits.shape, segments.shape
        slot_scores = plan.scratch("float32", batch, k)
        slot_classes, leaders, numbers = (plan.scratch("int32", batch, k) for _ in range(3))
        tallies = plan.scratch("int32", batch, k, 5)
        slots = {"K": k, "BLOCK_K": power_of_two(k)}
        block_classes = power_of_two(class_logits.shape[2])
        block_slots = min(power_of_two(k), max(1, 1024 // block_classes))
        rivals = {**slots, "BLOCK": min(power_of_two(k), max(1, 2048 // power_of_two(k)))}

        plan.variant()
        logits = plan.tile(f"{_KERNELS}:assign_pixels", logits=(8192, 4096, 2048))["logits"]
        cells = max(1, logits // (self.stride * max(power_of_two(k), 8)))
        tile, run = plan.tile(f"{_KERNELS}:measure_segments", ROWS=(32, 16, 64), COLUMNS=(64, 32)), 2048
        plan.launch(
            f"{_KERNELS}:classify_slots",
            (ceil_div(k, block_slots), batch),
            class_logits=class_logits,
            scores=slot_scores,
            classes=slot_classes,
            K=k,
            CLASSES=class_logits.shape[2] - 1,
            BLOCK_SLOTS=block_slots,
            BLOCK_CLASSES=block_classes,
        )
        plan.launch(
            f"{_KERNELS}:choose_leaders",
            (ceil_div(k, rivals["BLOCK"]), batch),
            warps=8,
            scores=slot_scores,
            classes=slot_classes,
            leaders=leaders,
            tallies=tallies,
            THINGS=self.things,
            THRESHOLD=float(np.float32(self.class_threshold)),
            **rivals,
        )
        plan.launch(
            f"{_KERNELS}:assign_pixels",
            (ceil_div(h * w, cells), batch),
            warps=8,
            mask_logits=mask_logits,
            leaders=leaders,
            owners=segments,
            h=h,
            w=w,
            STRIDE=self.stride,
            THRESHOLD=float(np.float32(self.pixel_threshold)),
            BLOCK=cells,
            **slots,
        )
        plan.launch(
            f"{_KERNELS}:measure_segments",
            (ceil_div(width, tile["COLUMNS"]), ceil_div(height, tile["ROWS"]), batch),
            warps=8,
            owners=segments,
            tallies=tallies,
            height=height,
            width=width,
            K=k,
            **tile,
        )
        plan.launch(
            f"{_KERNELS}:rank_segments",
            (ceil_div(k, rivals["BLOCK"]), batch),
            warps=8,
            scores=slot_scores,
            classes=slot_classes,
            tallies=tallies,
            numbers=numbers,
            out_count=count,
            out_boxes=boxes,
            out_scores=scores,
            out_labels=labels,
            LIMITS=(self.things, max(self.thing_area, 1), max(self.stuff_area, 1)),
            **rivals,
        )
        plan.launch(
            f"{_KERNELS}:number_pixels",
            (ceil_div(height * width, run), batch),
            numbers=numbers,
            segments=segments,
            pixels=height * width,
            K=k,
            BLOCK=run,
        )


def _look_up(g: Body, table: Value, indices: Value) -> Value:
    """table [B, n], indices [B, H, W] -> [B, H, W]."""
    flat = indices.reshape(0, -1)
    return g.Reshape(g.GatherElements(table, g.Where(flat < 0, table.size(1) - 1, flat), axis=1), g.Shape(indices))


def _histogram(g: Body, owners: Value, k: Value, axis: int) -> Value:
    """owners [B, H, W] in 0..K -> [B, lines, K] FP32: each slot's pixels in each line that runs along `axis`."""
    if g.static:  # TensorRT has no scatter that adds.
        return g.ReduceSum(g.Equal(owners.unsqueeze(3), g.arange(k)).to("float32"), [axis], keepdims=0)
    lines = owners if axis == 2 else g.Transpose(owners, perm=[0, 2, 1])
    zeros = g.Expand(0.0, g.shape(lines.size(0), lines.size(1), k + 1))
    return g.ScatterElements(zeros, lines, g.Expand(1.0, g.Shape(lines)), axis=2, reduction="add").slice(2, 0, -1)


def _extent(g: Body, histogram: Value) -> tuple[Value, Value]:
    """Each slot's first line and the one after its last, as [B, K]."""
    present, line = histogram > 0.0, g.arange(histogram.size(1)).to("float32").unsqueeze(1)
    first = g.ReduceMin(g.Where(present, line, histogram.size(1).to("float32")), [1], keepdims=0)
    return first, g.ReduceMax(g.Where(present, line + 1.0, 0.0), [1], keepdims=0)
