"""Class-wise NMS on boxes that are decoded already, and that all classes share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import Field

from deploycc.errors import InputError
from deploycc.ops import suppression
from deploycc.ops.base import PluginOp
from deploycc.ops.body import Body, Value
from deploycc.plans.builder import Buffer, PlanBuilder, Spec, power_of_two

if TYPE_CHECKING:
    from torch import Tensor


class ClassNms(PluginOp):
    """boxes [B, R, 4], scores [B, R, classes] -> count [B, 1], rows [B, K], scores [B, K], labels [B, K].

    Every (row, class) pair with a score above 0 is a candidate. The caller gathers what it needs by `rows`.
    """

    iou_threshold: float = Field(ge=0, le=1)
    max_detections: int = Field(ge=1, le=4096)  # K

    def outputs(self, *inputs: Spec | Buffer) -> list[Spec]:
        count, _, scores, labels = suppression.detection_specs(inputs[0].shape[0], self.max_detections)
        return [count, labels, scores, labels]

    def reference(self, *inputs: Tensor) -> list[Tensor]:
        import torch

        results = []
        for boxes, scores in zip(*inputs, strict=True):
            rows, labels = torch.where(scores > 0)
            scores = scores[rows, labels]
            best = suppression.best_after_nms(boxes[rows], scores, labels, self.iou_threshold, self.max_detections)
            results.append((rows[best].int(), scores[best], labels[best].int()))
        return suppression.pad_results(results, self.max_detections)

    def body(self, g: Body, *inputs: Value) -> list[Value]:
        boxes, scores = inputs
        batch, r, classes = (scores.size(axis) for axis in range(3))
        scores = g.Transpose(g.Where(scores > 0.0, scores, suppression.DEAD), perm=[0, 2, 1])
        boxes = g.Expand(boxes.unsqueeze(1), g.shape(1, classes, 1, 1)).reshape(-1, r, 4)
        k = self.max_detections
        scores = suppression.nms_body(g, boxes, scores.reshape(-1, r), self.iou_threshold, k, ordered=False)
        scores = g.Transpose(scores.reshape(batch, classes, r), perm=[0, 2, 1]).reshape(0, -1)
        best, indices = suppression.top_k_body(g, scores, k)
        real = best > suppression.DEAD
        indices = g.Where(real, indices, 0)
        rows = indices // classes
        labels = indices - rows * classes
        return [g.ReduceSum(real.to("int32"), [1]), rows.to("int32"), g.Where(real, best, 0.0), labels.to("int32")]

    def launches(self, plan: PlanBuilder, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        boxes, scores = inputs
        batch, r, classes = scores.shape
        if r > suppression.MAX_ROWS:
            raise InputError(
                f"The NMS plugin takes at most {suppression.MAX_ROWS} boxes an image, and the model has {r}. "
                "Lower its nms_pre or topk_candidates and export it again."
            )
        k = min(self.max_detections, r)
        kept, kept_counts = plan.scratch("int64", batch, classes, k), plan.scratch("int32", batch, classes)
        few = min(power_of_two(r), 1024)
        listed = plan.scratch("int32", batch, classes, few)
        plan.variant()
        plan.launch(
            f"{suppression.NMS_KERNELS}:suppress_shared",
            (classes, batch),
            warps=max(1, min(32, power_of_two(r) // 256)),
            boxes=boxes,
            scores=scores,
            listed=listed,
            kept=kept,
            kept_counts=kept_counts,
            R=r,
            CLASSES=classes,
            K=k,
            IOU_THRESHOLD=suppression.fp32_threshold(self.iou_threshold),
            BLOCK=power_of_two(r),
            FEW=few,
        )
        suppression.launch_merge(plan, kept, kept_counts, None, outputs, classes)
