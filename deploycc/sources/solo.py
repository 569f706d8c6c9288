"""SOLO, Decoupled SOLO and SOLOv2, from MMDetection's checkpoints and the original repository's."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from deploycc.bundle.manifest import Postprocess
from deploycc.checkpoints import mmdet_solo
from deploycc.checkpoints.read import Checkpoint
from deploycc.data.detections import Detections
from deploycc.data.images import Frame
from deploycc.models.solo import MASK_STRIDE, Solo, SoloSettings
from deploycc.models.towers import resized
from deploycc.sources.classes import default_names
from deploycc.sources.native import NativeSource, changed, resized_to


class SoloSource(NativeSource):
    family, first_label = "solo", 0
    title = "SOLO, Decoupled SOLO and SOLOv2"
    architecture, settings_type = Solo, SoloSettings
    stage_titles: ClassVar = {
        "input": "resizing and normalisation",
        "features": "backbone",
        "classes": "class head",
        "mask_head": "mask head",
        "boxes": "mask NMS",
    }

    @staticmethod
    def from_checkpoint(checkpoint: Checkpoint, config: Path | None) -> nn.Module | None:
        return mmdet_solo.build(checkpoint, config) if mmdet_solo.recognises(checkpoint.state) else None

    def override(self, **settings: float | None) -> None:
        own, least = self.module.settings, settings.get("score_threshold")
        self.reconfigure(
            preprocess=resized_to(own.preprocess, settings.get("min_size"), settings.get("max_size")),
            selection=changed(
                own.selection,
                # Scores only fall after the first threshold, so a candidate below the last one can change nothing.
                score_threshold=max(own.selection.score_threshold, least or 0),
                min_score=least,
                max_detections=settings.get("max_detections"),
            ),
        )

    def shifted(self, shift: float) -> dict[str, Any]:
        selection = self.module.settings.selection
        moved = {"score_threshold": shift, "iou_threshold": shift, "mask_threshold": shift / 100}
        fields = {name: float(np.clip(getattr(selection, name) + by, 0, 1)) for name, by in moved.items()}
        return {"selection": changed(selection, **fields)}

    def postprocess(self) -> Postprocess:
        selection = self.module.settings.selection
        return Postprocess(
            score_threshold=selection.min_score,
            max_detections=selection.max_detections,
            form="map_masks",
            mask_stride=MASK_STRIDE,
            mask_threshold=selection.mask_threshold,
        )

    def class_names(self) -> tuple[str, ...]:
        return self.module.settings.names or default_names(self.module.settings.classes, self.first_label)

    def _pasted(self, frame: Frame, soft: Tensor) -> NDArray[np.bool_]:
        if not len(soft):
            return np.zeros((0, *frame.source), np.bool_)
        on_image = resized(soft[None], *frame.canvas)[:, :, : frame.size[0], : frame.size[1]]
        return (resized(on_image, *frame.source)[0] > self.module.settings.selection.mask_threshold).cpu().numpy()

    def masks(self, image: NDArray[np.uint8]) -> NDArray[np.bool_]:
        frame, rows = self._run(image, self.module)
        return self._pasted(frame, rows[-1])

    def finish(self, frame: Frame, *rows: Tensor) -> Detections:
        _, scores, labels, soft = rows
        return Detections.from_masks(None, scores.cpu().numpy(), labels.cpu().numpy(), self._pasted(frame, soft))
