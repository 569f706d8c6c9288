"""MaX-DeepLab, from deeplab2's checkpoints."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from deploycc.bundle.manifest import Postprocess, Preprocess
from deploycc.checkpoints import deeplab2, deeplab2_files
from deploycc.checkpoints.deeplab2_config import COCO_CLASSES, COCO_THINGS
from deploycc.checkpoints.read import Checkpoint
from deploycc.data.detections import Detections
from deploycc.data.images import Frame
from deploycc.errors import InputError
from deploycc.models.max_deeplab import MaxDeepLab, MaxDeepLabSettings
from deploycc.sources.classes import default_names
from deploycc.sources.native import NativeSource

# The stuff of COCO's panoptic task, in the order of its category ids.
_COCO_STUFF = (  # noqa: SIM905
    "banner blanket bridge cardboard counter curtain door-stuff floor-wood flower fruit gravel house light "
    "mirror-stuff net pillow platform playingfield railroad river road roof sand sea shelf snow stairs tent towel "
    "wall-brick wall-stone wall-tile wall-wood water-other window-blind window-other tree-merged fence-merged "
    "ceiling-merged sky-other-merged cabinet-merged table-merged floor-other-merged pavement-merged mountain-merged "
    "grass-merged dirt-merged paper-merged food-other-merged building-other-merged rock-merged wall-other-merged "
    "rug-merged"
).split()


class MaxDeepLabSource(NativeSource):
    family = "max_deeplab"
    title = "MaX-DeepLab-S"
    architecture, settings_type = MaxDeepLab, MaxDeepLabSettings
    stage_titles: ClassVar = {
        "input": "resizing and normalisation",
        "features": "encoder, transformers and decoder",
        "heads": "class and mask heads",
        "boxes": "panoptic merge",
    }

    @staticmethod
    def from_checkpoint(checkpoint: Checkpoint, config: Path | None) -> nn.Module | None:
        return deeplab2.build(checkpoint.path, config) if deeplab2_files.is_checkpoint(checkpoint.path) else None

    def override(self, **settings: float | None) -> None:
        sizes = {size for name in ("min_size", "max_size") if (size := settings.get(name)) is not None}
        if len(sizes) > 1:
            raise InputError("MaX-DeepLab has a square canvas. Give its side as --min-size or --max-size, not two.")
        if settings.get("max_detections") not in (None, slots := self.module.settings.slots):
            raise InputError(f"MaX-DeepLab has a row for each of its {slots} slots. Leave out --max-detections.")
        self.reconfigure(size=next(iter(sizes), None), class_threshold=settings.get("score_threshold"))

    def shifted(self, shift: float) -> dict[str, Any]:
        return {"class_threshold": float(np.clip(self.module.settings.class_threshold + shift, 0, 1))}

    def preprocess(self) -> Preprocess:
        side = self.module.settings.size
        return Preprocess(min_size=side, max_size=side, pad_multiple=side, rounding="two_floors", resampler="corners")

    def postprocess(self) -> Postprocess:
        own = self.module.settings
        return Postprocess(
            score_threshold=own.class_threshold, max_detections=own.slots, form="segments", things=own.things
        )

    def class_names(self) -> tuple[str, ...]:
        own = self.module.settings
        if (own.classes, own.things) == (COCO_CLASSES, COCO_THINGS):
            return ("void", *default_names(COCO_THINGS, first_label=0), *_COCO_STUFF)
        return ("void", *(f"class {label}" for label in range(1, own.classes + 1)))

    def finish(self, frame: Frame, *rows: Tensor) -> Detections:
        """The map is cut to the image and resized as by TensorFlow's nearest neighbour with aligned corners."""
        _, scores, labels, segments = rows
        for axis, (have, wanted) in enumerate(zip(frame.size, frame.source, strict=True)):
            places = torch.arange(wanted, device=segments.device) * (torch.tensor(have - 1) / max(wanted - 1, 1))
            segments = segments.index_select(axis, (places.double() + 0.5).long().clamp_max(have - 1))
        masks = (
            segments == torch.arange(1, len(scores) + 1, dtype=segments.dtype, device=segments.device)[:, None, None]
        )
        return Detections.from_masks(None, *(x.cpu().numpy() for x in (scores, labels, masks)), panoptic=True)
