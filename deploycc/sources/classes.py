"""Class names for a model that brings none."""

from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights


def default_names(labels: int, first_label: int) -> tuple[str, ...]:
    """COCO's, for its 91 category ids or for its 80 classes from label 0. Otherwise numbers."""
    by_id = ("background", *MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:])
    coco = by_id if first_label else tuple(name for name in by_id[1:] if name != "N/A")
    numbered = (*by_id[:first_label], *(f"class {label}" for label in range(first_label, labels)))
    return coco if labels == len(coco) else numbered
