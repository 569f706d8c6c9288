"""torchvision's FCOS, on any backbone. Every setting is read from the module."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision.models.detection._utils import BoxLinearCoder
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOS, FCOSClassificationHead, FCOSHead, FCOSRegressionHead
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from deploycc.bundle.manifest import Postprocess
from deploycc.checkpoints import torchvision_fcos
from deploycc.checkpoints.read import Checkpoint
from deploycc.checkpoints.settings import read_settings
from deploycc.data.detections import Detections
from deploycc.errors import InputError
from deploycc.forms.base import Placed
from deploycc.models.fcos import PointDetector
from deploycc.models.point_decoding import LevelOutputs, PointDecoding
from deploycc.sources import torchvision_layers as layers
from deploycc.sources.fcos import STAGE_TITLES
from deploycc.sources.torchvision import TorchvisionSource

_REPLACED_PARTS = {
    "": FCOS,
    "transform": GeneralizedRCNNTransform,
    "anchor_generator": AnchorGenerator,
    "head": FCOSHead,
    "head.classification_head": FCOSClassificationHead,
    "head.regression_head": FCOSRegressionHead,
}


class _Head(nn.Module):
    """The stock head's layers, level by level. It predicts distances in units of each level's anchor."""

    def __init__(self, head: Any, units: Sequence[float]) -> None:
        super().__init__()
        self.classes, self.boxes, self.units = head.classification_head, head.regression_head, units

    def forward(self, pyramid: Sequence[Tensor]) -> list[LevelOutputs]:
        levels = []
        for features, unit in zip(pyramid, self.units, strict=True):
            logits, for_box = self.classes.cls_logits(self.classes.conv(features)), self.boxes.conv(features)
            sides = self.boxes.bbox_reg(for_box).float().relu() * unit
            levels.append(LevelOutputs(logits, self.boxes.bbox_ctrness(for_box), sides))
        return levels


class TorchvisionFcos(TorchvisionSource):
    family, names = "fcos", ("fcos_resnet50_fpn",)
    title = f"torchvision FCOS ({names[0]})"
    stage_titles: ClassVar = STAGE_TITLES

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        for name, stock in _REPLACED_PARTS.items():
            layers.require_stock(module.get_submodule(name), stock, f"model.{name}".rstrip("."))
        layers.require_stock(self.module.box_coder, BoxLinearCoder, "model.box_coder")
        anchors = [level.flatten().tolist() for level in self.module.anchor_generator.cell_anchors]
        if any(a != [-a[2], -a[2], a[2], a[2]] for a in anchors) or not self.module.box_coder.normalize_by_size:
            raise InputError("FCOS is supported with one square anchor a location, as its unit of distance. Use that.")
        self._units, self._classes = [int(2 * a[2]) for a in anchors], self.module.head.classification_head.num_classes

    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        return isinstance(module, FCOS)

    @staticmethod
    def from_checkpoint(checkpoint: Checkpoint, config: Path | None) -> nn.Module | None:
        if not torchvision_fcos.recognises(checkpoint.state):
            return None
        return torchvision_fcos.build(checkpoint.state, read_settings(config), checkpoint.path)

    def _selector(self) -> Any:
        return self.module

    def _decoding(self) -> PointDecoding:
        return PointDecoding(
            style="torchvision",
            strides=self._units,
            top_k=self.module.topk_candidates,
            score_threshold=max(self.module.score_thresh, 0),
            iou_threshold=self.module.nms_thresh,
            max_detections=self.module.detections_per_img,
        )

    def postprocess(self) -> Postprocess:
        return Postprocess(**self._decoding().model_dump(include=set(Postprocess.model_fields)), form="boxes")

    def deployable(self) -> nn.Module:
        backbone, head = map(layers.exportable, (self.module.backbone, self.module.head))
        normalize = layers.normalize(self.module.transform)
        return PointDetector(normalize, backbone, _Head(head, self._units), self._decoding()).eval()

    def masks(self, image: NDArray[np.uint8]) -> Tensor:
        return self._run(image)["boxes"].cpu()

    def detect(self, image: NDArray[np.uint8]) -> Detections:
        result = self._run(image)
        boxes, scores, labels = (result[key].cpu().numpy() for key in ("boxes", "scores", "labels"))
        return Detections.from_placed(Placed(boxes), scores, labels, (image.shape[0], image.shape[1]))

    def trace(self, image: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        levels, logits = itertools.count(), self.module.head.classification_head.cls_logits
        seen = self._trace(image, {logits: lambda out: {f"classes/{next(levels)}": out}})
        return seen | {"boxes": self.detect(image).boxes}
