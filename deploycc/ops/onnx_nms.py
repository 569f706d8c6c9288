"""ONNX's NonMaxSuppression, with padded rows and a count in place of a shape that depends on the data."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field

from deploycc.errors import InputError
from deploycc.ops.base import PluginOp
from deploycc.ops.body import Body, Value
from deploycc.plans.builder import Buffer, PlanBuilder, Size, Spec, ceil_div, combine

if TYPE_CHECKING:
    from torch import Tensor

_KERNELS = "deploycc.kernels.onnx_nms"
NO_LIMIT = 2**31 - 1


class OnnxNms(PluginOp):
    """boxes [B, N, 4], scores [B, classes, N], real [1] int32, cap [1] int64, iou_threshold [1] and, optionally,
    score_threshold [1] -> selected [B x classes x min(N, limit), 3] int64, count [1].

    Only the first `real` boxes take part, and each class of each image keeps at most `cap`. A selected row is an
    image, a class and a box. Rows go by image, class, falling score and index. Those past the count are zero.
    """

    centers: bool = False  # A box is a centre and a size. Otherwise it is any two opposite corners.
    limit: int = Field(default=NO_LIMIT, ge=1, le=NO_LIMIT)  # A bound on `cap`, which sizes the output.

    def _per_class(self, n: Any) -> Any:
        if n is None or self.limit == NO_LIMIT:
            return n
        if isinstance(n, int | Size):
            return combine("min", n, self.limit)
        import torch

        return torch.sym_min(n, self.limit)

    def outputs(self, *inputs: Spec | Buffer) -> list[Spec]:
        batch, classes, n = inputs[1].shape
        known = all(dim is not None for dim in (batch, classes, n))
        return [Spec("int64", (batch * classes * self._per_class(n) if known else None, 3)), Spec("int32", (1,))]

    def reference(self, *inputs: Tensor) -> list[Tensor]:
        import torch
        from torchvision.ops import nms

        boxes, scores, real, cap, iou_threshold, *score_threshold = inputs
        a, b = boxes[..., :2], boxes[..., 2:]
        corners = torch.cat([a - b / 2, a + b / 2] if self.centers else [a.minimum(b), a.maximum(b)], 2)
        alive = scores > score_threshold[0] if score_threshold else torch.ones_like(scores, dtype=torch.bool)
        alive[..., max(int(real), 0) :] = False
        rows = []
        for image, label in itertools.product(*map(range, scores.shape[:2])):
            (members,) = torch.where(alive[image, label])
            kept = members[nms(corners[image, members], scores[image, label, members], max(float(iou_threshold), 0))]
            rows += [(image, label, box) for box in kept[: max(min(int(cap), self.limit), 0)].tolist()]
        selected = cap.new_zeros(scores.shape[0] * scores.shape[1] * self._per_class(scores.shape[2]), 3)
        selected[: len(rows)] = cap.new_tensor(rows).reshape(-1, 3)
        return [selected, real.new_tensor([len(rows)])]

    def body(self, g: Body, *inputs: Value) -> list[Value]:
        if g.static:
            raise InputError("NonMaxSuppression has no form in fixed-shape standard operators")
        boxes, scores, real, cap, *thresholds = inputs
        end = g.Max(real.to("int64"), 0)
        selected = g.NonMaxSuppression(
            g.Slice(boxes, [0], end, [1]),
            g.Slice(scores, [0], end, [2]),
            g.Min(cap, self.limit),
            *thresholds,
            center_point_box=int(self.centers),
        )
        rows, count = scores.size(0) * scores.size(1) * g.Min(scores.size(2), self.limit), selected.size(0)
        return [g.Pad(selected, g.shape(0, 0, rows - count, 0)), count.to("int32")]

    def launches(self, plan: PlanBuilder, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        boxes, scores, real, cap, iou_threshold, *score_threshold = inputs
        batch, classes, n = scores.shape
        segments, k = batch * classes, self._per_class(n)
        keys, order = plan.scratch("int64", segments, n), plan.scratch("int32", segments, n)
        found, counts = plan.scratch("int32", segments), plan.scratch("int32", segments)
        kept, kept_boxes = plan.scratch("int32", segments, k), plan.scratch("float32", segments, k, 4)

        plan.variant()
        plan.launch(
            f"{_KERNELS}:list_candidates",
            (segments,),
            warps=8,
            scores=scores,
            n=n,
            real=real,
            threshold=inputs[-1],
            keys=keys,
            found=found,
            THRESHOLDED=bool(score_threshold),
            BLOCK=2048,
        )
        # After a threshold most segments are short, so together they get no more programs than fill a GPU.
        programs = combine("min", ceil_div(n, 16), ceil_div(4096, combine("max", segments, 1)))
        plan.launch(
            f"{_KERNELS}:sort_candidates", (segments, programs), keys=keys, found=found, n=n, order=order, BLOCK=16
        )
        plan.launch(
            f"{_KERNELS}:keep_boxes",
            (segments,),
            warps=8,
            boxes=boxes,
            order=order,
            found=found,
            cap=cap,
            iou_threshold=iou_threshold,
            classes=classes,
            n=n,
            k=k,
            kept=kept,
            kept_boxes=kept_boxes,
            counts=counts,
            CENTERS=self.centers,
            BLOCK=64,
        )
        plan.launch(
            f"{_KERNELS}:write_selected",
            (segments, combine("max", ceil_div(k, 256), 1)),
            kept=kept,
            counts=counts,
            classes=classes,
            k=k,
            selected=outputs[0],
            count=outputs[1],
            BLOCK=256,
        )
