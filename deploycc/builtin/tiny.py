"""What the small SOLO and PolarMask models have in common."""

from typing import Literal

from deploycc.bundle.manifest import Preprocess
from deploycc.models.solo import SoloSettings
from deploycc.models.towers import Towers
from deploycc.models.trunk import Trunk
from deploycc.ops.mask_nms import MaskSelection

SHAPES: tuple[str, ...] = ("disc", "triangle", "star", "crescent", "cross", "ring")
PREPROCESS = Preprocess(min_size=256, max_size=384, pad_multiple=32, rounding="nearest", resampler="opencv")
# The stages are those of `maskrcnn-tiny`, whose weights training starts from.
TRUNK = Trunk(stem=32, widths=(32, 64, 96, 128), blocks=(1, 1, 2, 1), bottleneck=False, channels=32)
MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
CANDIDATES = 100
MAX_DETECTIONS = 30


def solo_settings(variant: Literal["solo", "decoupled", "v2"]) -> SoloSettings:
    return SoloSettings(
        variant=variant,
        preprocess=PREPROCESS,
        mean=MEAN,
        std=STD,
        trunk=TRUNK,
        towers=Towers(width=32, depth=3, groups=4),
        classes=len(SHAPES),
        grids=(20, 16, 10, 6, 4),
        min_areas=(2, 2, 8, 16, 16),  # The smallest shapes cover about six pixels at stride 4.
        feature_width=32,
        kernel_size=32,
        selection=MaskSelection(pre_nms_top_k=CANDIDATES, max_detections=MAX_DETECTIONS),
    )
