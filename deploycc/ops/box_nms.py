"""Detections from a box head: softmax, decoding, class-wise NMS and each image's best K."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from deploycc.errors import InputError
from deploycc.ops import suppression
from deploycc.ops.base import PluginOp
from deploycc.ops.body import Body, Value
from deploycc.ops.box_coding import BoxCoding
from deploycc.plans.builder import Buffer, PlanBuilder, Spec, ceil_div, power_of_two

if TYPE_CHECKING:
    from torch import Tensor


class BoxNms(PluginOp):
    """logits [B, R, classes], deltas [B, R, 4 classes], rois [B, R, 4], roi_count [B, 1], image_sizes [B, 2]
    -> count [B, 1], boxes [B, K, 4], scores [B, K], labels [B, K].

    Every (RoI, class) pair above the score threshold is a candidate, unless the class is the background.
    """

    score_threshold: float = Field(ge=0, le=1)
    iou_threshold: float = Field(ge=0, le=1)
    max_detections: int = Field(ge=1, le=4096)  # K
    coding: BoxCoding = BoxCoding(weights=(10.0, 10.0, 5.0, 5.0), min_side=1e-2)
    # With up to this many candidates, frameworks keep classes apart by adding label * (largest coordinate + 1)
    # to the boxes. That rounds them by some thousandths of a pixel, which decides overlaps that lie on the
    # threshold, in about one photo in forty. Adding the same gives the same detections.
    shift_up_to: int = 0
    first_label: Literal[0, 1] = 1  # 1 if the first class is the background, and 0 if the last is.

    def half_inputs(self, inputs: int) -> range:
        return range(2)

    def outputs(self, *inputs: Spec | Buffer) -> list[Spec]:
        return suppression.detection_specs(inputs[2].shape[0], self.max_detections)

    def reference(self, *inputs: Tensor) -> list[Tensor]:
        import torch

        results = []
        for logits, deltas, rois, count, image_size in zip(*inputs, strict=True):
            scores = logits.float().softmax(1)
            boxes, usable = self.coding.decode(rois[:, None], deltas.unflatten(1, (-1, 4)), image_size)
            usable &= scores > self.score_threshold
            usable[:, self.first_label - 1] = False
            usable[max(int(count), 0) :] = False
            boxes, scores, labels = boxes[usable], scores[usable], torch.where(usable)[1].int()
            moved = boxes + labels[:, None] * (boxes.max() + 1) if 0 < len(boxes) <= self.shift_up_to else boxes
            best = suppression.best_after_nms(moved, scores, labels, self.iou_threshold, self.max_detections)
            results.append((boxes[best], scores[best], labels[best]))
        return suppression.pad_results(results, self.max_detections)

    def body(self, g: Body, *inputs: Value) -> list[Value]:
        logits, deltas, rois, roi_count, image_sizes = inputs
        batch, r, classes = (logits.size(axis) for axis in range(3))
        scores = g.Transpose(g.Softmax(logits.to("float32")), perm=[0, 2, 1])
        deltas = g.Transpose(deltas.to("float32").reshape(0, 0, -1, 4), perm=[0, 3, 2, 1])
        boxes, usable = self.coding.decode_body(g, g.Transpose(rois, perm=[0, 2, 1]).unsqueeze(2), deltas, image_sizes)
        label = g.arange(classes).unsqueeze(1)
        real = (g.arange(r) < roi_count.to("int64").unsqueeze(2)) & (
            label > 0 if self.first_label else label < classes - 1
        )
        alive = usable & real & (scores > self.score_threshold)
        scores = g.Where(alive, scores, suppression.DEAD)
        few = g.ReduceSum(alive.to("float32"), [1, 2]) <= float(self.shift_up_to)
        largest = g.ReduceMax(g.Where(alive, g.ReduceMax(boxes, [3], keepdims=0), 0.0), [1, 2])
        shift = g.Where(few, largest + 1.0, 0.0) * label.to("float32")
        scores = suppression.nms_body(
            g,
            (boxes + shift.unsqueeze(3)).reshape(-1, r, 4),
            scores.reshape(-1, r),
            self.iou_threshold,
            self.max_detections,
            ordered=False,
        )
        # Back to RoI-major order, which is the order that breaks ties.
        scores = g.Transpose(scores.reshape(batch, classes, r), perm=[0, 2, 1]).reshape(0, -1)
        boxes = g.Transpose(boxes, perm=[0, 2, 1, 3]).reshape(0, -1, 4)
        count, boxes, scores, indices = suppression.best_body(g, boxes, scores, self.max_detections)
        labels = (indices - indices // classes * classes).to("int32")
        return [count, boxes, scores, g.Where(scores > 0.0, labels, np.int32(0))]

    def launches(self, plan: PlanBuilder, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        logits, deltas, rois, roi_count, image_sizes = inputs
        batch, r, classes = logits.shape
        if r > suppression.MAX_ROWS:
            raise InputError(
                f"The box NMS plugin takes at most {suppression.MAX_ROWS} proposals an image, and the model has "
                f"{r}. Lower its number of proposals after NMS and export it again."
            )
        k = min(self.max_detections, r)
        scores = plan.scratch("float32", batch, classes, r)
        boxes = plan.scratch("float32", batch, r * classes, 4)
        kept = plan.scratch("int64", batch, classes - 1, k)
        kept_counts = plan.scratch("int32", batch, classes - 1)

        plan.variant()
        find = f"{suppression.NMS_KERNELS}:find_candidates"
        rows = max(1, plan.tile(find, pairs=(512, 256, 1024))["pairs"] // power_of_two(classes))
        tallies = plan.scratch("float32", batch, ceil_div(r, rows), 2)
        plan.launch(
            find,
            (tallies.shape[1], batch),
            logits=logits,
            deltas=deltas,
            rois=rois,
            roi_counts=roi_count,
            image_sizes=image_sizes,
            scores=scores,
            boxes=boxes,
            tallies=tallies,
            R=r,
            CLASSES=classes,
            BACKGROUND=0 if self.first_label else classes - 1,
            SCORE_THRESHOLD=self.score_threshold,
            **self.coding.constants(),
            BLOCK_R=rows,
            BLOCK_CLASSES=power_of_two(classes),
        )
        plan.launch(
            f"{suppression.NMS_KERNELS}:suppress_class",
            (classes - 1, batch),
            warps=max(1, min(32, power_of_two(r) // 128)),
            scores=scores,
            boxes=boxes,
            tallies=tallies,
            kept=kept,
            kept_counts=kept_counts,
            R=r,
            CLASSES=classes,
            FIRST_LABEL=self.first_label,
            K=k,
            IOU_THRESHOLD=suppression.fp32_threshold(self.iou_threshold),
            SHIFT_UP_TO=self.shift_up_to,
            TALLIES=tallies.shape[1],
            BLOCK=power_of_two(r),
        )
        suppression.launch_merge(plan, kept, kept_counts, boxes, outputs, classes)
