"""`polarmask-tiny`: PolarMask at a small width, trained on generated scenes of shapes."""

from deploycc.builtin import tiny
from deploycc.models.fcos import Fcos, FcosSettings
from deploycc.models.point_decoding import PointDecoding
from deploycc.models.towers import Towers

CLASSES = tiny.SHAPES

SETTINGS = FcosSettings(
    preprocess=tiny.PREPROCESS,
    mean=tiny.MEAN,
    std=tiny.STD,
    trunk=tiny.TRUNK.model_copy(update={"levels": "P3-P7"}),
    towers=Towers(width=48, depth=2, groups=4),
    classes=len(CLASSES),
    rays=36,
    decoding=PointDecoding(
        style="legacy", top_k=tiny.CANDIDATES, max_detections=tiny.MAX_DETECTIONS, centerness_bonus=0.5
    ),
)


def build() -> Fcos:
    """The architecture, with random weights."""
    return Fcos(SETTINGS)
