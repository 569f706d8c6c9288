"""FCOS (Tian et al., 2019), and PolarMask (Xie et al., 2020), which adds a tower that predicts rays to an outline."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from deploycc.bundle.manifest import Preprocess
from deploycc.models.normalize import Normalize
from deploycc.models.point_decoding import LevelOutputs, PointDecoding
from deploycc.models.towers import Towers
from deploycc.models.trunk import Trunk, pyramid_of
from deploycc.ops import Stage
from deploycc.record import Record


class PointDetector(nn.Module):
    """images [B, 3, H, W], image_sizes [B, 2] -> count, boxes, scores, labels and, with rays, polygons.

    In the legacy style NMS depends on each original image's height and width, so it takes source_sizes [B, 2] too.
    """

    def __init__(
        self, normalize: Normalize, backbone: nn.Module, head: nn.Module, decoding: PointDecoding, rays: int = 0
    ) -> None:
        """`head` gives a list of `LevelOutputs` for a list of feature maps."""
        super().__init__()
        self.normalize, self.backbone, self.head, self.decoding = normalize, backbone, head, decoding
        self.INPUTS = ("images", "image_sizes", "source_sizes")[: 3 if decoding.style == "legacy" else 2]
        self.OUTPUTS = ("count", "boxes", "scores", "labels", "polygons")[: 5 if rays else 4]

    def dense(self, images: Tensor, image_sizes: Tensor) -> list[LevelOutputs]:
        """Training starts from these."""
        return self.head([*pyramid_of(self.normalize, self.backbone, images, image_sizes).values()])

    def forward(self, images: Tensor, image_sizes: Tensor, source_sizes: Tensor | None = None) -> tuple[Tensor, ...]:
        levels = [
            level._replace(
                classes=Stage(name=f"classes/{at}")(level.classes)[0], sides=Stage(name=f"sides/{at}")(level.sides)[0]
            )
            for at, level in enumerate(self.dense(images, image_sizes))
        ]
        return self.decoding(images, levels, image_sizes, source_sizes)


class FcosSettings(Record):
    preprocess: Preprocess
    mean: tuple[float, float, float] = (122.7717, 115.9465, 102.9801)  # Red, green, blue.
    std: tuple[float, float, float] = (1, 1, 1)
    trunk: Trunk = Trunk(levels="P3-P7")
    towers: Towers = Towers()
    classes: PositiveInt = 80
    names: tuple[str, ...] = ()  # Of the classes, if the checkpoint had them.
    rays: NonNegativeInt = 0  # PolarMask has 36.
    distances: Literal["exp", "strides"] = "exp"  # exp(x) pixels, or max(x, 0) strides.
    centerness_tower: Literal["class", "box"] = "class"
    decoding: PointDecoding


class FcosHead(nn.Module):
    def __init__(self, settings: FcosSettings) -> None:
        super().__init__()
        self.settings, towers, channels = settings, settings.towers, settings.trunk.channels
        levels = len(settings.decoding.strides)
        self.cls_convs, self.conv_cls = towers.tower(channels), towers.output(settings.classes)
        self.reg_convs, self.conv_reg = towers.tower(channels), towers.output(4)
        self.conv_centerness = towers.output(1)
        self.scales = nn.Parameter(torch.ones(levels))
        if settings.rays:
            self.mask_convs, self.conv_mask = towers.tower(channels), towers.output(settings.rays)
            self.mask_scales = nn.Parameter(torch.ones(levels))

    def _pixels(self, raw: Tensor, scale: Tensor, stride: float) -> Tensor:
        scaled = raw.float() * scale
        return scaled.exp() if self.settings.distances == "exp" else scaled.relu() * stride

    def forward(self, pyramid: Sequence[Tensor]) -> list[LevelOutputs]:
        levels, settings = [], self.settings
        for at, (features, stride) in enumerate(zip(pyramid, settings.decoding.strides, strict=True)):
            for_class, for_box = self.cls_convs(features), self.reg_convs(features)
            rays = None
            if settings.rays:
                rays = self._pixels(self.conv_mask(self.mask_convs(features)), self.mask_scales[at], stride)
            centerness = self.conv_centerness(for_box if settings.centerness_tower == "box" else for_class)
            sides = self._pixels(self.conv_reg(for_box), self.scales[at], stride)
            levels.append(LevelOutputs(self.conv_cls(for_class), centerness, sides, rays))
        return levels


class Fcos(PointDetector):
    """FCOS as MMDetection builds it, or PolarMask."""

    def __init__(self, settings: FcosSettings) -> None:
        normalize, backbone = Normalize(settings.mean, settings.std), settings.trunk.build()
        super().__init__(normalize, backbone, FcosHead(settings), settings.decoding, settings.rays)
        self.settings = settings
