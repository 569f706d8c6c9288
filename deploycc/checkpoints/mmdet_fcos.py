"""Build the FCOS of an MMDetection checkpoint, or the PolarMask of one from its own repository."""

from pathlib import Path

import torch
from torch import nn

from deploycc.checkpoints import mmdet, weights
from deploycc.checkpoints.mmdet_config import MmSection, class_names, find_config, published_pipeline
from deploycc.checkpoints.mmdet_input import read_input
from deploycc.checkpoints.python_config import Config
from deploycc.checkpoints.read import Checkpoint, State
from deploycc.checkpoints.section import Section
from deploycc.errors import InputError
from deploycc.models.fcos import Fcos, FcosSettings
from deploycc.models.point_decoding import PointDecoding

_NAMES = {r"^bbox_head": "head", r"^head\.polar_": "head.conv_", r"^head\.scales_bbox": "head.scales"}
_STRIDES = [8, 16, 32, 64, 128]
_RAYS, _CENTERNESS_BONUS = 36, 0.5  # Constants in PolarMask's head.


def recognises(state: State) -> bool:
    return any(f"bbox_head.{prefix}_centerness.weight" in state for prefix in ("conv", "polar", "fcos"))


def _published(state: State, polar: bool) -> Config:
    """The weights hint at which: a ResNeXt came from PyTorch, and only the later FCOS has biases in its towers."""
    width, per_group = state["backbone.body.layer1.0.conv2.weight"].shape[:2]
    later = "head.cls_convs.0.conv.bias" in state
    normalize: Config = {"mean": [103.53, 116.28, 123.675] if later else [102.9801, 115.9465, 122.7717], "std": [1] * 3}
    if width != per_group:
        normalize = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375], "bgr_to_rgb": True}
    model = {
        "data_preprocessor": normalize | {"pad_size_divisor": 32},
        "backbone": {"style": "caffe" if width == per_group else "pytorch"},
        "neck": {"start_level": 1, "add_extra_convs": "on_output", "relu_before_extra_convs": True},
        "bbox_head": {"strides": _STRIDES} | ({} if polar else {"norm_on_bbox": later, "centerness_on_reg": later}),
        "test_cfg": {
            "nms_pre": 1000,
            "score_thr": 0.05,
            "nms": {"iou_threshold": 0.6 if later else 0.5},
            "max_per_img": 100,
        },
    }
    return {"model": model, "test": published_pipeline([1280, 768] if polar else [1333, 800], keep_ratio=not polar)}


def _decoding(model: Section, head: Section, polar: bool) -> PointDecoding:
    with model.section("test_cfg") as test:
        test.require("min_bbox_size", 0)
        return PointDecoding(
            style="legacy" if polar else "mmdetection",
            strides=head.get("strides", default=[4, 8, 16, 32, 64]),
            top_k=test.get("nms_pre"),
            score_threshold=test.get("score_thr"),
            iou_threshold=mmdet.read_nms(test),
            max_detections=test.get("max_per_img"),
            centerness_bonus=_CENTERNESS_BONUS * polar,
            polygon_bounds=polar and head.get("mask_nms", default=False),
        )


def build(checkpoint: Checkpoint, config_path: Path | None) -> nn.Module:
    if "bbox_head.fcos_centerness.weight" in checkpoint.state:
        raise InputError(
            f"{checkpoint.path} is FCOS from MMDetection 1, which is not supported. Upgrade it to version 2 or later."
        )
    state, polar = mmdet.renamed(checkpoint, "P3-P7", _NAMES), "bbox_head.polar_mask.weight" in checkpoint.state
    with weights.reading(checkpoint, "PolarMask" if polar else "FCOS"):
        classes = len(state["head.conv_cls.weight"])
        config = find_config(checkpoint, config_path, _published(state, polar))
        with MmSection("model", config["model"]) as model:
            model.require("type", "PolarMask" if polar else "FCOS")
            given, trunk = read_input(config, model), mmdet.read_trunk(model, state, "P3-P7")
            with model.section("bbox_head") as head:
                head.require("type", "PolarMask_Head" if polar else "FCOSHead")
                head.agree(num_classes=classes + polar)  # PolarMask counts a background.
                head.require("use_dcn", False)
                head.require("dcn_on_last_conv", False)
                head.require("bbox_coder", {"type": "DistancePointBBoxCoder"})
                head.ignore("regress_ranges", "center_sampling", "center_sample_radius")
                with head.section("loss_cls", {}) as loss:  # It also chooses between sigmoid and softmax.
                    loss.require("use_sigmoid", True)
                    loss.ignore("type", "gamma", "alpha", "reduction", "activated")
                towers, decoding = mmdet.read_towers(head, state), _decoding(model, head, polar)
                in_strides, on_box = (head.get(key, default=False) for key in ("norm_on_bbox", "centerness_on_reg"))
        if polar and not given.preprocess.fixed_size:
            raise InputError(
                "PolarMask with resize_keep_ratio=True scales both axes back by one factor, which is not supported. "
                "Set it to False, as in the published configs."
            )

        state["head.scales"] = torch.stack(mmdet.take_levels(state, "head.scales.{}.scale")).flatten()
        if polar:
            state["head.mask_scales"] = torch.stack(mmdet.take_levels(state, "head.scales_mask.{}.scale")).flatten()
        settings = FcosSettings(
            preprocess=given.preprocess,
            mean=given.mean,
            std=given.std,
            trunk=trunk,
            towers=towers,
            classes=classes,
            names=class_names(checkpoint, classes),
            rays=_RAYS * polar,
            distances="strides" if in_strides else "exp",
            centerness_tower="box" if on_box else "class",
            decoding=decoding,
        )
        return weights.load(Fcos(settings), state, checkpoint, bgr=given.bgr)
