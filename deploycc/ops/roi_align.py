"""RoIAlign or RoIPool over a feature pyramid, with each RoI's level chosen from its area."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Self, get_args

from pydantic import NonNegativeInt, PositiveInt, model_validator

from deploycc.ops.base import PluginOp
from deploycc.ops.body import Body, Value
from deploycc.ops.roi_align_onnx import pool_body
from deploycc.plans.builder import Buffer, PlanBuilder, Spec, ceil_div, power_of_two
from deploycc.plans.schema import DType, Layout, channel_group

if TYPE_CHECKING:
    from torch import Tensor

_KERNEL = "deploycc.kernels.roi_align:pyramid_roi_align"
# The mean or the largest of a bin's bilinear samples, those off the map being 0; ONNX's "max", the largest of their
# weighted corners; and RoIPool, the largest of a bin's pixels, with the bins of Caffe and torchvision or of mmcv.
Mode = Literal["average", "max", "corner_max", "pool", "mmcv_pool"]


class PyramidRoiAlign(PluginOp):
    """rois [N, 4], image_index [N], *features [B, C, H, W] -> [N, C, *size].

    A row whose image index is not in 0..B-1, or whose box is not finite, pools to zeros.

    Pixel i of a map is centred at i + 0.5. `aligned` samples it there. Without, it is sampled at i, half a
    pixel off, and a box is at least one pixel wide: that is what torchvision's detectors are trained with.
    """

    size: tuple[PositiveInt, PositiveInt]
    scales: tuple[float, ...]  # Map pixels for each image pixel, by level.
    # The least box area of each level, the first being 0. Frameworks differ in their formulas and their
    # rounding, and areas can say exactly what each does.
    level_areas: tuple[float, ...] = (0.0,)
    samples: NonNegativeInt = 2  # For each bin and axis. 0 means the bin's size in pixels, rounded up.
    aligned: bool = False
    mode: Mode = "average"
    # For INT8 features, the value of one step on each level. The result is then INT8 too if it has a step of its
    # own, and otherwise FP16.
    input_steps: tuple[float, ...] = ()
    output_step: float | None = None

    @model_validator(mode="after")
    def _one_area_a_level(self) -> Self:
        if len(self.level_areas) != len(self.scales) or sorted(self.level_areas) != list(self.level_areas):
            raise ValueError("level_areas must give one area for each scale, in rising order")
        return self

    @property
    def pools_pixels(self) -> bool:
        """Whether this is RoIPool, which has no use for `samples` and `aligned`."""
        return self.mode.endswith("pool")

    def half_inputs(self, inputs: int) -> range:
        return range(2, inputs)

    def outputs(self, *inputs: Spec | Buffer) -> list[Spec]:
        rois, _, feature = inputs[:3]
        dtype: DType = "int8" if self.output_step else "float16" if self.input_steps else feature.dtype
        return [Spec(dtype, (rois.shape[0], feature.shape[1], *self.size))]

    def reference(self, *inputs: Tensor) -> list[Tensor]:
        import torch
        from torchvision.ops import box_area

        from deploycc.ops.roi_align_torch import pool_level

        rois, image_index, *features = inputs
        if self.input_steps:
            features = [feature.float() * step for feature, step in zip(features, self.input_steps, strict=True)]
        area = box_area(rois)
        levels = (area[:, None] >= rois.new_tensor(self.level_areas[1:])).sum(1)
        real = (image_index >= 0) & (image_index < len(features[0])) & area.isfinite()
        pooled = rois.new_zeros(len(rois), features[0].shape[1], *self.size)
        for level, (feature, scale) in enumerate(zip(features, self.scales, strict=True)):
            rows = torch.where(real & (levels == level))[0]
            boxes = torch.cat([image_index[rows, None], rois[rows]], 1)
            pooled[rows] = pool_level(self, feature.float(), boxes, scale)
        if self.output_step:
            return [(pooled / self.output_step).round().clamp(-128, 127).to(torch.int8)]
        return [pooled.to(torch.float16 if self.input_steps else features[0].dtype)]

    def body(self, g: Body, *inputs: Value) -> list[Value]:
        rois, image_index, *features = inputs
        if self.input_steps:
            features = [feature.to("float32") * step for feature, step in zip(features, self.input_steps, strict=True)]
        pooled = pool_body(self, g, rois, image_index.to("int64"), features)
        if self.output_step:
            return [g.Clip(g.Round(pooled / self.output_step), -128.0, 127.0).to("int8")]
        return [pooled.to("float16") if self.input_steps else pooled]

    def launches(self, plan: PlanBuilder, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        rois, image_index, *features = inputs
        (out,) = outputs
        channels, bins = out.shape[1], self.size[0] * self.size[1]
        first, last = features[0].channels_last, out.channels_last
        # Convolutions want channels-last on both sides, and a fully connected head wants linear output.
        pairs: tuple[tuple[Layout, Layout], ...] = ((first, last), (first, "linear"), ("linear", "linear"))
        for source, target in pairs:
            # A tile is long where memory is contiguous: whole pixels, or else all the bins of some channels.
            block_c = min(power_of_two(max(channels, 8)), 256 if target == last else 64 if source == first else 16)
            block_bins = min(power_of_two(bins), max(64 if target == "linear" else 8, 2048 // block_c))
            plan.variant({**dict.fromkeys(features, source), out: target})
            block_c, block_bins = plan.tile(
                _KERNEL,
                BLOCK_C=(block_c, *(n for n in (block_c // 2, block_c * 2) if 32 <= n <= channels)),
                BLOCK_BINS=(block_bins, *(n for n in (block_bins // 2, block_bins * 2) if 4 <= n <= bins)),
            ).values()
            plan.launch(
                _KERNEL,
                (rois.shape[0] * (ceil_div(channels, block_c) * ceil_div(bins, block_bins)),),
                warps=max(2, block_c * block_bins // 512),
                features=features,
                heights=[feature.shape[2] for feature in features],
                widths=[feature.shape[3] for feature in features],
                batch=features[0].shape[0],
                rois=rois,
                image_index=image_index,
                out=out,
                C=channels,
                IN_GROUP=channel_group(channels, source),
                OUT_GROUP=channel_group(channels, target),
                SCALES=self.scales,
                GAINS=tuple(step / (self.output_step or 1) for step in self.input_steps) or (1.0,) * len(features),
                LEVEL_AREAS=self.level_areas,
                OUT_H=self.size[0],
                OUT_W=self.size[1],
                SAMPLES=self.samples,
                ALIGNED=self.aligned,
                MODE=get_args(Mode).index(self.mode),
                BLOCK_C=block_c,
                BLOCK_BINS=block_bins,
            )
