"""PolarMask, from its own repository's checkpoints, and FCOS, from MMDetection's."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from deploycc.bundle.manifest import Postprocess
from deploycc.checkpoints import mmdet_fcos
from deploycc.checkpoints.read import Checkpoint
from deploycc.data.detections import Detections
from deploycc.data.images import Frame
from deploycc.forms.base import Placed, scale_back
from deploycc.models.fcos import Fcos, FcosSettings
from deploycc.sources.classes import default_names
from deploycc.sources.native import NativeSource, changed, resized_to

STAGE_TITLES = {
    "input": "resizing and normalisation",
    "features": "backbone",
    "classes": "class head",
    "sides": "box head",
    "boxes": "decoding and NMS",
}


class FcosSource(NativeSource):
    first_label = 0
    title = "PolarMask and MMDetection's FCOS"
    architecture, settings_type = Fcos, FcosSettings
    stage_titles: ClassVar = STAGE_TITLES

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.family = "polarmask" if self.module.settings.rays else "fcos"

    @staticmethod
    def from_checkpoint(checkpoint: Checkpoint, config: Path | None) -> nn.Module | None:
        return mmdet_fcos.build(checkpoint, config) if mmdet_fcos.recognises(checkpoint.state) else None

    def override(self, **settings: float | None) -> None:
        own = self.module.settings
        self.reconfigure(
            preprocess=resized_to(own.preprocess, settings.get("min_size"), settings.get("max_size")),
            decoding=changed(
                own.decoding, min_score=settings.get("score_threshold"), max_detections=settings.get("max_detections")
            ),
        )

    def shifted(self, shift: float) -> dict[str, Any]:
        decoding, names = self.module.settings.decoding, ("score_threshold", "iou_threshold")
        return {"decoding": changed(decoding, **{n: float(np.clip(getattr(decoding, n) + shift, 0, 1)) for n in names})}

    def postprocess(self) -> Postprocess:
        settings = self.module.settings
        return Postprocess(
            score_threshold=settings.decoding.min_score,
            iou_threshold=settings.decoding.iou_threshold,
            max_detections=settings.decoding.max_detections,
            form="polygons" if settings.rays else "boxes",
            rays=settings.rays or None,
        )

    def class_names(self) -> tuple[str, ...]:
        return self.module.settings.names or default_names(self.module.settings.classes, self.first_label)

    def finish(self, frame: Frame, *rows: Tensor) -> Detections:
        import cv2

        boxes, scores, labels, *outlines = (values.cpu().numpy() for values in rows)
        scale = scale_back(frame.source, frame.size)
        boxes = boxes / np.tile(scale, 2)
        if not outlines:
            return Detections.from_placed(Placed(boxes), scores, labels, frame.source)
        polygons, masks = outlines[0] / scale, np.zeros((len(boxes), *frame.source), np.uint8)
        for mask, polygon in zip(masks, polygons, strict=True):
            cv2.drawContours(mask, [polygon.astype(np.int32)], -1, [1], cv2.FILLED)
        return Detections.from_masks(boxes, scores, labels, masks.view(np.bool_), polygons=polygons)
