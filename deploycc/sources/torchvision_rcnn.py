"""torchvision's Faster, Mask and Keypoint R-CNN, on any backbone. Every setting is read from the module."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import MultiScaleRoIAlign

from deploycc.bundle.manifest import Postprocess
from deploycc.checkpoints import torchvision_rcnn
from deploycc.checkpoints.read import Checkpoint
from deploycc.checkpoints.settings import read_settings
from deploycc.data.detections import Detections
from deploycc.errors import InputError, first_line
from deploycc.forms.base import Placed
from deploycc.models.rcnn import Rcnn
from deploycc.models.trunk import named_maps
from deploycc.ops import BoxNms
from deploycc.ops.suppression import TORCHVISION_SHIFT_LIMIT
from deploycc.sources import torchvision_layers as layers
from deploycc.sources.rcnn import STAGE_TITLES, mask_shifts
from deploycc.sources.torchvision import TorchvisionSource

_REPLACED_PARTS = {
    "": GeneralizedRCNN,
    "transform": GeneralizedRCNNTransform,
    "rpn": RegionProposalNetwork,
    "rpn.anchor_generator": AnchorGenerator,
    "roi_heads": RoIHeads,
    "roi_heads.box_roi_pool": MultiScaleRoIAlign,
}
_MIN_DETECTION_SIDE = 1e-2  # A constant in torchvision's `postprocess_detections`.
_MASK_THRESHOLD = 0.5


class TorchvisionRcnn(TorchvisionSource):
    names = (
        "maskrcnn_resnet50_fpn",
        "maskrcnn_resnet50_fpn_v2",
        "fasterrcnn_resnet50_fpn",
        "fasterrcnn_resnet50_fpn_v2",
        "fasterrcnn_mobilenet_v3_large_fpn",
        "fasterrcnn_mobilenet_v3_large_320_fpn",
        "keypointrcnn_resnet50_fpn",
    )
    title = "torchvision's Mask, Faster and Keypoint R-CNN"
    stage_titles: ClassVar = STAGE_TITLES

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        heads = self.module.roi_heads
        layers.require_stock(heads, RoIHeads, "model.roi_heads")
        if heads.has_keypoint() and heads.has_mask():
            raise InputError("An R-CNN with both a mask and a keypoint head is not supported. Remove one of them.")
        self._extra = "mask" if heads.has_mask() else "keypoint" if heads.has_keypoint() else None
        self.family = "mask_rcnn" if heads.has_mask() else "keypoint_rcnn" if self._extra else "faster_rcnn"
        pool = {f"roi_heads.{self._extra}_roi_pool": MultiScaleRoIAlign} if self._extra else {}
        for name, stock in (_REPLACED_PARTS | pool).items():
            layers.require_stock(module.get_submodule(name), stock, f"model.{name}".rstrip("."))
        for name in ("rpn", "roi_heads"):
            layers.require_stock(module.get_submodule(name).box_coder, BoxCoder, f"model.{name}.box_coder")
        self._probe()

    def _branch(self, name: str) -> list[Any]:
        return [getattr(self.module.roi_heads, f"{name}_{part}") for part in ("roi_pool", "head", "predictor")]

    @torch.no_grad()
    def _probe(self) -> None:
        """Learn the shapes, on a square image.

        This also fixes the poolers' scales. They cache what they infer on their first call, and a very flat
        first image would make them infer wrongly.
        """
        preprocess, outputs = self.preprocess(), []
        size = preprocess.fixed_size or preprocess.canvas((256, 256))
        try:
            features = named_maps(self.module.backbone(torch.zeros(1, 3, *preprocess.canvas(size))))
            boxes = [torch.tensor([[0.0, 0.0, 8.0, 8.0]])]
            for pool, head, predictor in map(self._branch, filter(None, ("box", self._extra))):
                outputs.append(predictor(head(pool(features, boxes, [size]))))
        except (RuntimeError, AssertionError, IndexError, ValueError) as error:
            raise InputError(
                f"The model itself fails on an RGB image of {size[1]} x {size[0]}: {first_line(error)}. "
                "deploycc needs a model that runs on three channels, at any size unless it sets fixed_size."
            ) from error
        self._feature_names, self._classes = [*features], outputs[0][0].shape[1]
        self._form: dict[str, Any] = {"form": "boxes"}
        if self._extra == "keypoint":
            self._form = {"form": "keypoints", "keypoints": outputs[1].shape[1]}
        elif self._extra:
            classes, height, width = outputs[1].shape[1:]
            if height != width or classes < self._classes:
                raise InputError(
                    f"The mask predictor gives {(classes, height, width)}. It must give a square mask for each of the "
                    f"box predictor's {self._classes} classes."
                )
            self._form = {"mask_size": width}

    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        return isinstance(module, GeneralizedRCNN)

    @staticmethod
    def from_checkpoint(checkpoint: Checkpoint, config: Path | None) -> nn.Module | None:
        if not torchvision_rcnn.recognises(checkpoint.state):
            return None
        return torchvision_rcnn.build(checkpoint.state, read_settings(config), checkpoint.path)

    def _selector(self) -> Any:
        return self.module.roi_heads

    def postprocess(self) -> Postprocess:
        nms = self._box_nms()
        return Postprocess(**nms.model_dump(include=set(Postprocess.model_fields)), **self._form)

    def _box_nms(self) -> BoxNms:
        heads = self.module.roi_heads
        return BoxNms(
            score_threshold=max(heads.score_thresh, 0),
            iou_threshold=heads.nms_thresh,
            max_detections=heads.detections_per_img,
            coding=layers.box_coding(heads.box_coder, _MIN_DETECTION_SIDE),
            shift_up_to=TORCHVISION_SHIFT_LIMIT,
        )

    def deployable(self) -> nn.Module:
        model, branches = self.module, dict[str, Any]()
        for name in filter(None, ("box", self._extra)):
            pool, *head = self._branch(name)
            branches[f"{name}_branch"] = layers.roi_branch(pool, self._feature_names, *head)
        return Rcnn(
            normalize=layers.normalize(model.transform),
            backbone=layers.exportable(model.backbone),
            rpn_head=layers.StackedRpnHead(layers.exportable(model.rpn.head)),
            proposals=layers.proposals(model.rpn),
            box_nms=self._box_nms(),
            **branches,
        ).eval()

    def masks(self, image: NDArray[np.uint8]) -> Tensor:
        result = self._run(image)
        return (result["masks"][:, 0] > _MASK_THRESHOLD if "masks" in result else result["boxes"]).cpu()

    def detect(self, image: NDArray[np.uint8]) -> Detections:
        return self._detections(self._run(image), image.shape[:2], _MASK_THRESHOLD)

    def near_misses(self, image: NDArray[np.uint8], shift: float) -> Iterator[Detections]:
        if self._extra == "mask":
            result = self._run(image)
            yield from (self._detections(result, image.shape[:2], _MASK_THRESHOLD + by) for by in mask_shifts(shift))

    @staticmethod
    def _detections(result: dict[str, Tensor], size: tuple[int, int], threshold: float) -> Detections:
        boxes, scores, labels = (result[key].cpu().numpy() for key in ("boxes", "scores", "labels"))
        if "masks" in result:
            masks = (result["masks"][:, 0] > threshold).cpu().numpy()
            return Detections.from_masks(boxes, scores, labels, masks)
        points = None
        if "keypoints" in result:
            points = torch.cat([result["keypoints"][..., :2], result["keypoints_scores"][..., None]], 2).cpu().numpy()
        return Detections.from_placed(Placed(boxes, points=points), scores, labels, size)

    def trace(self, image: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        model = self.module
        readers: dict[nn.Module, Any] = {
            model.rpn.head: lambda out: {f"rpn/{i}": torch.cat(two, 1) for i, two in enumerate(zip(*out, strict=True))},
            model.rpn: lambda out: {"proposals": out[0][0][None]},
            model.roi_heads: lambda out: {
                "boxes": out[0][0]["boxes"][None],
                **({"masks": out[0][0]["masks"][None, :, 0]} if self._extra == "mask" else {}),
            },
        }
        return self._trace(image, readers)
