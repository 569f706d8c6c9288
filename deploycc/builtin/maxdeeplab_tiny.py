"""`maxdeeplab-tiny`: MaX-DeepLab at a small width, trained on generated scenes of shapes."""

from deploycc.builtin import tiny
from deploycc.models.max_deeplab import MaxDeepLab, MaxDeepLabSettings

CLASSES = ("void", *tiny.SHAPES, "background")

SETTINGS = MaxDeepLabSettings(
    size=161,
    classes=len(CLASSES) - 1,
    things=len(CLASSES) - 2,
    stem=(16, 16, 32),
    filters=(32, 40, 48, 56),
    blocks=(1, 3, 2, 1),
    heads=4,
    span=33,
    slots=24,
    memory_channels=64,
    transformer_filters=32,
    feed_forward_channels=128,
    slot_head_channels=64,
    pixel_head_channels=48,
    mask_channels=32,
    class_threshold=0.7,
    thing_area=16,
    stuff_area=100,
)


def build() -> MaxDeepLab:
    """The architecture, with random weights."""
    return MaxDeepLab(SETTINGS)
