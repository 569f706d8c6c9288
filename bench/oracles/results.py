"""Read what an oracle recorded."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from deploycc.data.detections import Detections
from deploycc.forms.base import Placed


def detections_of(recorded: Mapping[str, Any], size: tuple[int, int]) -> Detections:
    boxes, scores, labels = (recorded[name] for name in ("boxes", "scores", "labels"))
    if "masks" not in recorded:
        return Detections.from_placed(Placed(boxes, points=recorded.get("keypoints")), scores, labels, size)
    masks = np.unpackbits(recorded["masks"], axis=2, count=size[1]).view(np.bool_)
    return Detections.from_masks(
        boxes if boxes.any() else None, scores, labels, masks, polygons=recorded.get("polygons")
    )
