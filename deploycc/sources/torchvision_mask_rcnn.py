"""torchvision's Mask R-CNN, on any backbone. Every setting is read from the module."""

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
from deploycc.errors import InputError, first_line
from deploycc.models.rcnn import MaskRcnn
from deploycc.models.trunk import named_maps
from deploycc.ops import BoxNms
from deploycc.ops.suppression import TORCHVISION_SHIFT_LIMIT
from deploycc.runtime.detections import Detections
from deploycc.sources import torchvision_layers as layers
from deploycc.sources.torchvision import TorchvisionSource

_REPLACED_PARTS = {
    "": GeneralizedRCNN,
    "transform": GeneralizedRCNNTransform,
    "rpn": RegionProposalNetwork,
    "rpn.anchor_generator": AnchorGenerator,
    "roi_heads": RoIHeads,
    "roi_heads.box_roi_pool": MultiScaleRoIAlign,
    "roi_heads.mask_roi_pool": MultiScaleRoIAlign,
}
_MIN_DETECTION_SIDE = 1e-2  # A constant in torchvision's `postprocess_detections`.
_MASK_THRESHOLD = 0.5


class TorchvisionMaskRcnn(TorchvisionSource):
    names = ("maskrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn_v2")
    family = "mask_rcnn"
    title = f"torchvision Mask R-CNN ({', '.join(names)})"
    stage_titles: ClassVar = {
        "input": "resizing and normalisation",
        "features": "backbone",
        "rpn": "RPN head",
        "proposals": "proposals",
        "boxes": "box head and NMS",
        "masks": "mask head",
    }

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        heads = self.module.roi_heads
        layers.require_stock(heads, RoIHeads, "model.roi_heads")
        if heads.has_keypoint() or not heads.has_mask():
            kind = "A keypoint head" if heads.has_keypoint() else "An R-CNN without a mask head"
            raise InputError(f"{kind} is not supported. Give a Mask R-CNN.")
        for name, stock in _REPLACED_PARTS.items():
            layers.require_stock(module.get_submodule(name), stock, f"model.{name}".rstrip("."))
        for name in ("rpn", "roi_heads"):
            layers.require_stock(module.get_submodule(name).box_coder, BoxCoder, f"model.{name}.box_coder")
        self._probe()

    @torch.no_grad()
    def _probe(self) -> None:
        """Learn the shapes, on a square image.

        This also fixes the poolers' scales. They cache what they infer on their first call, and a very flat
        first image would make them infer wrongly.
        """
        heads, preprocess = self.module.roi_heads, self.preprocess()
        size = preprocess.fixed_size or preprocess.canvas((256, 256))
        try:
            features = named_maps(self.module.backbone(torch.zeros(1, 3, *preprocess.canvas(size))))
            boxes = [torch.tensor([[0.0, 0.0, 8.0, 8.0]])]
            logits, _ = heads.box_predictor(heads.box_head(heads.box_roi_pool(features, boxes, [size])))
            masks = heads.mask_predictor(heads.mask_head(heads.mask_roi_pool(features, boxes, [size])))
        except (RuntimeError, AssertionError, IndexError, ValueError) as error:
            raise InputError(
                f"The model itself fails on an RGB image of {size[1]} x {size[0]}: {first_line(error)}. "
                "deploycc needs a model that runs on three channels, at any size unless it sets fixed_size."
            ) from error
        if masks.shape[2] != masks.shape[3] or masks.shape[1] < logits.shape[1]:
            raise InputError(
                f"The mask predictor gives {tuple(masks.shape[1:])}. It must give a square mask for each of the "
                f"box predictor's {logits.shape[1]} classes."
            )
        self._feature_names, self._classes, self._mask_size = [*features], logits.shape[1], masks.shape[3]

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
        return Postprocess(**nms.model_dump(include=set(Postprocess.model_fields)), mask_size=self._mask_size)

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
        model, heads, names = self.module, self.module.roi_heads, self._feature_names
        return MaskRcnn(
            normalize=layers.normalize(model.transform),
            backbone=layers.exportable(model.backbone),
            rpn_head=layers.StackedRpnHead(layers.exportable(model.rpn.head)),
            proposals=layers.proposals(model.rpn),
            box_branch=layers.roi_branch(heads.box_roi_pool, names, heads.box_head, heads.box_predictor),
            box_nms=self._box_nms(),
            mask_branch=layers.roi_branch(heads.mask_roi_pool, names, heads.mask_head, heads.mask_predictor),
        ).eval()

    def masks(self, image: NDArray[np.uint8]) -> Tensor:
        return (self._run(image)["masks"][:, 0] > _MASK_THRESHOLD).cpu()

    def detect(self, image: NDArray[np.uint8]) -> Detections:
        result = self._run(image)
        boxes, scores, labels = (result[key].cpu().numpy() for key in ("boxes", "scores", "labels"))
        return Detections.from_masks(boxes, scores, labels, (result["masks"][:, 0] > _MASK_THRESHOLD).cpu().numpy())

    def trace(self, image: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        model = self.module
        readers: dict[nn.Module, Any] = {
            model.rpn.head: lambda out: {f"rpn/{i}": torch.cat(two, 1) for i, two in enumerate(zip(*out, strict=True))},
            model.rpn: lambda out: {"proposals": out[0][0][None]},
            model.roi_heads: lambda out: {
                "boxes": out[0][0]["boxes"][None],
                "masks": out[0][0]["masks"][None, :, 0],
            },
        }
        return self._trace(image, readers)
