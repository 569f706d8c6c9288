"""Build the torchvision Faster, Mask or Keypoint R-CNN, v1 or v2, that a state dict belongs to."""

from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat
from torch import nn
from torchvision.models import get_model_weights
from torchvision.models.detection import FasterRCNN, KeypointRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import FrozenBatchNorm2d

from deploycc import progress
from deploycc.checkpoints.read import FACTORY_CURE, State, load_state
from deploycc.checkpoints.resnet import trunk_of
from deploycc.checkpoints.settings import validated
from deploycc.errors import InputError
from deploycc.files import sha256
from deploycc.record import Record


class Config(Record):
    """What weights do not record, under the names and with the defaults of torchvision's `MaskRCNN`."""

    norm_eps: NonNegativeFloat = 1e-5  # Of the trunk's batch norm.
    anchor_sizes: tuple[tuple[PositiveFloat, ...], ...] = ((32,), (64,), (128,), (256,), (512,))
    aspect_ratios: tuple[PositiveFloat, ...] = (0.5, 1.0, 2.0)
    min_size: int = 800
    max_size: int = 1333
    image_mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    rpn_pre_nms_top_n_test: int = 1000
    rpn_post_nms_top_n_test: int = 1000
    rpn_nms_thresh: float = 0.7
    rpn_score_thresh: float = 0.0
    box_score_thresh: float = 0.05
    box_nms_thresh: float = 0.5
    box_detections_per_img: int = 100
    bbox_reg_weights: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat] = (10, 10, 5, 5)


def recognises(state: State) -> bool:
    return "rpn.head.cls_logits.weight" in state and "roi_heads.box_predictor.cls_score.weight" in state


def build(state: State, settings: dict[str, object], path: Path) -> nn.Module:
    config = validated(Config, {"norm_eps": 0.0, **settings} if _is_coco_v1(path) else settings)
    try:
        model = _architecture(state, config)
    except KeyError as error:
        raise InputError(f"{path} is not a ResNet-FPN R-CNN: it has no {error}. {FACTORY_CURE}") from None
    load_state(model, state, path)
    progress.note(
        "A checkpoint holds no settings. Unless an option or --config gives them, torchvision's defaults apply."
    )
    # Only a frozen batch norm, which counts no batches, can descend from COCO_V1.
    if "norm_eps" not in config.model_fields_set and "backbone.body.bn1.num_batches_tracked" not in state:
        progress.note("Batch norm eps is 1e-5. A model fine-tuned from torchvision's COCO_V1 needs `norm_eps: 0`.")
    return model


def _is_coco_v1(path: Path) -> bool:
    """torchvision runs these three files with eps 0. The names that they are published under end in their hashes."""
    urls = (get_model_weights(f"{kind}rcnn_resnet50_fpn")["COCO_V1"].url for kind in ("mask", "faster", "keypoint"))
    return sha256(path).startswith(tuple(Path(url).stem.rpartition("-")[2] for url in urls))


def _architecture(state: State, config: Config) -> FasterRCNN:
    v2 = "backbone.fpn.inner_blocks.0.1.running_mean" in state
    norm = nn.BatchNorm2d if v2 else None
    trunk = trunk_of(state, norm_eps=config.norm_eps)
    backbone = trunk.build(norm or FrozenBatchNorm2d, norm)
    channels = trunk.channels

    anchors = AnchorGenerator(config.anchor_sizes, (config.aspect_ratios,) * len(config.anchor_sizes))
    per_cell = len(state["rpn.head.cls_logits.weight"])
    if anchors.num_anchors_per_location() != [per_cell] * 5:
        raise InputError(
            f"The checkpoint has {per_cell} anchors a cell on 5 levels, but the anchor settings give "
            f"{anchors.num_anchors_per_location()}. Set anchor_sizes and aspect_ratios with --config."
        )
    classes, hidden = state["roi_heads.box_predictor.cls_score.weight"].shape
    kind: Any = FasterRCNN
    heads: dict[str, nn.Module] = {}
    if (upsample := state.get("roi_heads.mask_predictor.conv5_mask.weight")) is not None:
        kind, heads["mask_predictor"] = MaskRCNN, MaskRCNNPredictor(256, upsample.shape[1], classes)
        heads["mask_head"] = MaskRCNNHeads(channels, [256] * 4, 1, norm_layer=norm)
    elif (upsample := state.get("roi_heads.keypoint_predictor.kps_score_lowres.weight")) is not None:
        kind, heads["keypoint_predictor"] = KeypointRCNN, KeypointRCNNPredictor(*upsample.shape[:2])
    return kind(
        backbone,
        rpn_anchor_generator=anchors,
        rpn_head=RPNHead(channels, per_cell, conv_depth=2 if v2 else 1),
        box_head=FastRCNNConvFCHead((channels, 7, 7), [256] * 4, [hidden], norm_layer=norm)
        if v2
        else TwoMLPHead(channels * 7 * 7, hidden),
        box_predictor=FastRCNNPredictor(hidden, classes),
        **heads,
        **config.model_dump(exclude={"norm_eps", "anchor_sizes", "aspect_ratios"}),
    )
