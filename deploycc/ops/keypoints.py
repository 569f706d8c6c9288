"""Keypoints from heatmaps, as torchvision decodes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from deploycc.errors import InputError
from deploycc.ops.base import PluginOp
from deploycc.ops.body import Body, Value
from deploycc.plans.builder import Buffer, PlanBuilder, Spec, ceil_div, power_of_two

if TYPE_CHECKING:
    from torch import Tensor

_KERNELS = "deploycc.kernels.keypoints"
_LONGEST = 16384.0  # No canvas has a longer side. This bounds the work for a box that is not from a model.
_BANDS = 8  # Programs that share one heatmap's rows, so that a few large boxes still fill a GPU.


class Keypoints(PluginOp):
    """heatmaps [N, J, H, W], boxes [N, 4], image_index [N] -> [N, J, 3]: x, y and logit.

    A heatmap is resized bicubically to its box's size in pixels, rounded up. The keypoint is the centre of the first
    pixel that holds the maximum. A row with a negative image index gives zeros.
    """

    def half_inputs(self, inputs: int) -> range:
        return range(1)

    def outputs(self, *inputs: Spec | Buffer) -> list[Spec]:
        return [Spec("float32", (*inputs[0].shape[:2], 3))]

    def reference(self, *inputs: Tensor) -> list[Tensor]:
        import torch
        from torchvision.models.detection.roi_heads import heatmaps_to_keypoints

        heatmaps, boxes, image_index = inputs
        real, result = image_index >= 0, boxes.new_zeros(*heatmaps.shape[:2], 3)
        points, logits = heatmaps_to_keypoints(heatmaps[real].float(), boxes[real])
        result[real] = torch.cat([points[..., :2], logits[..., None]], 2)
        return [result]

    def body(self, g: Body, *inputs: Value) -> list[Value]:
        if g.static:
            raise InputError("resizing each heatmap to its box has no form in fixed-shape standard operators")
        heatmaps, boxes, image_index = inputs
        heatmaps, real = heatmaps.to("float32"), (image_index >= np.int32(0)).unsqueeze(1)
        sides = g.Where(real, g.Clip(boxes.slice(1, 2, 4) - boxes.slice(1, 0, 2), 1.0, _LONGEST), 1.0)
        pixels = g.Ceil(sides).to("int64")

        # Resizing an axis is a product with the identity matrix, resized.
        cells = [g.arange(heatmaps.size(axis)) for axis in (2, 3)]
        rows, columns = (g.Equal(each, each.unsqueeze(1)).to("float32") for each in cells)

        def peak(at: Value) -> list[Value]:
            size = g.Gather(g.Gather(pixels, at), [1, 0])
            down = g.Resize(rows, None, None, g.Where([True, False], size, g.Shape(rows)), mode="cubic")
            across = g.Resize(columns, None, None, g.Where([False, True], size, g.Shape(columns)), mode="cubic")
            resized = g.MatMul(g.MatMul(down, g.Gather(heatmaps, at)), across)
            by_row = g.ReduceMax(resized, [2], keepdims=0)
            y = g.ArgMax(by_row, axis=1)
            x = g.ArgMax(g.GatherND(resized, y, batch_dims=1), axis=1)
            return [g.Concat(x, y, axis=1), g.ReduceMax(by_row, [1])]

        places, logits = g.for_each(boxes.size(0), ["int64", "float32"], peak)
        points = (places.to("float32") + 0.5) * (sides / g.Ceil(sides)).unsqueeze(1) + boxes.slice(1, 0, 2).unsqueeze(1)
        return [g.Where(real.unsqueeze(2), g.Concat(points, logits, axis=2), 0.0)]

    def launches(self, plan: PlanBuilder, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        heatmaps, boxes, image_index = inputs
        n, joints, height, width = heatmaps.shape
        peaks = plan.scratch("int64", n, joints, _BANDS)
        shared = {"J": joints, "BANDS": _BANDS, "LONGEST": _LONGEST}
        plan.variant()
        plan.launch(
            f"{_KERNELS}:find_peaks",
            (n * joints, _BANDS),
            heatmaps=heatmaps,
            boxes=boxes,
            image_index=image_index,
            peaks=peaks,
            **shared,
            H=height,
            W=width,
            BLOCK_W=max(16, power_of_two(width)),
            **plan.tile(f"{_KERNELS}:find_peaks", ROWS=(32, 16), COLUMNS=(64, 32, 128)),
        )
        plan.launch(
            f"{_KERNELS}:place_peaks",
            (ceil_div(n * joints, 128),),
            peaks=peaks,
            boxes=boxes,
            image_index=image_index,
            total=n * joints,
            out=outputs[0],
            **shared,
            BLOCK=128,
        )
