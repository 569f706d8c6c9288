"""Mask R-CNN and Faster R-CNN, from Detectron2's checkpoints and MMDetection's."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from deploycc.bundle.manifest import Postprocess
from deploycc.checkpoints import detectron2, mmdet_rcnn
from deploycc.checkpoints.read import Checkpoint
from deploycc.data.detections import Detections
from deploycc.data.images import Frame
from deploycc.forms.base import Placed, scale_back
from deploycc.models.built_rcnn import BuiltRcnn, RcnnSettings
from deploycc.sources.classes import default_names
from deploycc.sources.native import NativeSource, changed, resized_to

STAGE_TITLES = {
    "input": "resizing and normalisation",
    "features": "backbone",
    "rpn": "RPN head",
    "proposals": "proposals",
    "boxes": "box head and NMS",
    "masks": "mask head",
}


def mask_shifts(shift: float) -> tuple[float, ...]:
    """The whole shift can flip further pixels of a small mask than the one that differs, so a tenth is tried too."""
    return -shift / 10, shift / 10, -shift, shift


class RcnnSource(NativeSource):
    first_label = 0
    title = "Mask and Faster R-CNN from Detectron2 and MMDetection"
    architecture, settings_type = BuiltRcnn, RcnnSettings
    stage_titles: ClassVar = STAGE_TITLES

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.family = "mask_rcnn" if self.module.settings.mask_head else "faster_rcnn"

    @staticmethod
    def from_checkpoint(checkpoint: Checkpoint, config: Path | None) -> nn.Module | None:
        reader = next((reader for reader in (detectron2, mmdet_rcnn) if reader.recognises(checkpoint.state)), None)
        return reader.build(checkpoint, config) if reader else None

    def override(self, **settings: float | None) -> None:
        own = self.module.settings
        self.reconfigure(
            preprocess=resized_to(own.preprocess, settings.pop("min_size", None), settings.pop("max_size", None)),
            box_nms=changed(own.box_nms, **settings),
        )

    def postprocess(self) -> Postprocess:
        own = self.module.settings
        masks = {"mask_size": own.mask_size, "pasting": "sample", "mask_threshold": own.mask_threshold}
        form = masks if own.mask_head else {"form": "boxes"}
        return Postprocess(**own.box_nms.model_dump(include=set(Postprocess.model_fields)), **form)

    def class_names(self) -> tuple[str, ...]:
        own = self.module.settings
        return own.names or default_names(own.box_head.outputs - 1, self.first_label)

    def _pasted(self, frame: Frame, boxes: NDArray[np.float32], soft: Tensor, shift: float = 0) -> NDArray[np.bool_]:
        """As both frameworks do on a CPU: one mask at a time, in its box and a pixel around that."""
        masks = soft.new_zeros(len(soft), *frame.source, dtype=torch.bool)

        def axis(low: float, high: float, limit: int) -> tuple[slice, Tensor]:
            start = min(max(math.floor(low) - 1, 0), limit)
            stop = min(math.ceil(high) + 1, limit)
            at = (torch.arange(start, stop, device=soft.device) + 0.5 - low) / (high - low) * 2 - 1
            return slice(start, stop), at.nan_to_num(-2, 0, 0)

        for mask, small, (x1, y1, x2, y2) in zip(masks, soft, boxes.tolist(), strict=True):
            (rows, y), (columns, x) = axis(y1, y2, frame.source[0]), axis(x1, x2, frame.source[1])
            grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), 2)[None]
            values = nn.functional.grid_sample(small[None, None].float(), grid, align_corners=False)[0, 0]
            mask[rows, columns] = values >= self.module.settings.mask_threshold + shift
        return masks.cpu().numpy()

    def _boxes(self, frame: Frame, boxes: Tensor) -> NDArray[np.float32]:
        return boxes.cpu().numpy() * np.tile(scale_back(frame.size, frame.source), 2)

    def masks(self, image: NDArray[np.uint8]) -> Any:
        frame, (found, _, _, *soft) = self._run(image, self.module)
        boxes = self._boxes(frame, found)
        return self._pasted(frame, boxes, soft[0]) if soft else boxes

    def finish(self, frame: Frame, *rows: Tensor, shift: float = 0) -> Detections:
        boxes, scores, labels = self._boxes(frame, rows[0]), rows[1].cpu().numpy(), rows[2].cpu().numpy()
        if len(rows) == 3:
            return Detections.from_placed(Placed(boxes), scores, labels, frame.source)
        return Detections.from_masks(boxes, scores, labels, self._pasted(frame, boxes, rows[3], shift))

    def near_misses(self, image: NDArray[np.uint8], shift: float) -> Iterator[Detections]:
        if self.module.settings.mask_head:
            frame, rows = self._run(image, self.module)
            yield from (self.finish(frame, *rows, shift=by) for by in mask_shifts(shift))
