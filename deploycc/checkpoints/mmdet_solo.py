"""Build the SOLO, Decoupled SOLO or SOLOv2 of an MMDetection checkpoint, or of one from the original repository."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from deploycc.checkpoints import mmdet, weights
from deploycc.checkpoints.mmdet_config import MmSection, class_names, find_config, published_pipeline
from deploycc.checkpoints.mmdet_input import read_input
from deploycc.checkpoints.python_config import Config
from deploycc.checkpoints.read import Checkpoint, State
from deploycc.checkpoints.section import Section
from deploycc.errors import InputError
from deploycc.models.solo import MASK_STRIDE, Solo, SoloSettings
from deploycc.ops.mask_nms import MaskSelection

_NAMES = {
    r"^mask_feat_head\.conv_pred\.0": "head.mask_feature_head.conv_pred",
    r"^mask_feat_head": "head.mask_feature_head",
    r"^(mask|bbox)_head": "head",
    r"^head\.cate_convs": "head.cls_convs",
    r"^head\.d?solo_cate": "head.conv_cls",
    r"^head\.ins_convs": "head.mask_convs",
    r"^head\.d?solo_ins_list": "head.conv_mask_list",
    r"^head\.solo_kernel": "head.conv_kernel",
}
# The head that a config must name for each variant.
_HEADS = {
    "solo": "SOLOHead",
    "decoupled": "DecoupledSOLOHead",
    "decoupled-light": "DecoupledSOLOLightHead",
    "v2": "SOLOV2Head",
}


def recognises(state: State) -> bool:
    outputs = ("mask_head.conv_cls", "bbox_head.solo_cate", "bbox_head.dsolo_cate")
    return any(f"{name}.weight" in state for name in outputs)


def _variant(state: State) -> Any:
    if "head.conv_mask_list_x.0.weight" in state:
        return "decoupled" if "head.mask_convs_x.0.conv.weight" in state else "decoupled-light"
    return "v2" if "head.conv_kernel.weight" in state else "solo"


def _grids(state: State, variant: str) -> list[int] | None:
    """SOLOv2's weights do not show them."""
    if variant == "solo":
        return [math.isqrt(len(state[f"head.conv_mask_list.{level}.weight"])) for level in range(5)]
    return None if variant == "v2" else [len(state[f"head.conv_mask_list_x.{level}.weight"]) for level in range(5)]


def _published(state: State, variant: str, head_key: str) -> Config:
    light_v2 = variant == "v2" and "head.cls_convs.2.conv.weight" not in state
    scale = [768, 448] if light_v2 else [852, 512] if variant == "decoupled-light" else [1333, 800]
    normalize = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375], "bgr_to_rgb": True}
    selection = {"nms_pre": 500, "score_thr": 0.1, "mask_thr": 0.5, "filter_thr": 0.05, "max_per_img": 100}
    model = {
        "data_preprocessor": normalize | {"pad_size_divisor": 32},
        "backbone": {"style": "pytorch"},
        "neck": {},
        head_key: {"strides": [8, 8, 16, 32, 32], "num_grids": _grids(state, variant) or [40, 36, 24, 16, 12]},
        "test_cfg": selection | {"kernel": "gaussian", "sigma": 2.0},
    }
    return {"model": model, "test": published_pipeline(scale)}


def _selection(model: Section) -> MaskSelection:
    with model.section("test_cfg") as test:
        return MaskSelection(
            score_threshold=test.get("score_thr"),
            mask_threshold=test.get("mask_thr"),
            pre_nms_top_k=test.get("nms_pre"),
            method=test.require("kernel", "gaussian", "linear", "greedy"),
            sigma=test.get("sigma", default=2.0),
            iou_threshold=test.get("iou_thr", default=0.5),
            min_score=max(test.get("update_thr", "filter_thr"), 0),
            max_detections=test.get("max_per_img"),
        )


def _check_mask_feature(owner: Section, key: str, groups: int) -> None:
    with owner.section(key, {}) as feature:
        for name, value in {"start_level": 0, "end_level": 3, "mask_stride": MASK_STRIDE}.items():
            feature.require(name, value)
        feature.ignore("type", "in_channels", "feat_channels", "out_channels", "num_classes")
        if feature.get("norm_cfg", default=None) and mmdet.read_groups(feature) != groups:
            raise InputError("The mask feature and the towers differ in num_groups, which is not supported.")
        feature.require("conv_cfg", None)


def build(checkpoint: Checkpoint, config_path: Path | None) -> nn.Module:
    state = mmdet.renamed(checkpoint, "P2-P6", _NAMES)
    with weights.reading(checkpoint, "SOLO"):
        variant, classes = _variant(state), len(state["head.conv_cls.weight"])
        original = not any(name.startswith("mask_head.") for name in checkpoint.state)
        config = find_config(
            checkpoint, config_path, _published(state, variant, "bbox_head" if original else "mask_head")
        )
        with MmSection("model", config["model"]) as model:
            model.require("type", "SOLO", "SOLOv2")
            given, trunk = read_input(config, model), mmdet.read_trunk(model, state, "P2-P6")
            head_key = "mask_head" if model.get("mask_head", default=None) else "bbox_head"
            with model.section(head_key) as head:
                head.require("type", *{_HEADS[variant]: 0, _HEADS[variant].replace("V2", "v2"): 0})
                head.agree(num_classes=classes + (head_key == "bbox_head"))  # The original counts a background.
                towers, grids = mmdet.read_towers(head, state), _grids(state, variant) or head.get("num_grids")
                head.agree(num_grids=grids)
                for key, value in {"cls_down_index": 0, "cate_down_pos": 0, "dynamic_conv_size": 1}.items():
                    head.require(key, value)
                for key in ("dcn_cfg", "with_deform", "use_dcn_in_tower"):
                    head.require(key, None, False)
                head.ignore("scale_ranges", "pos_scale", "sigma", "base_edge_list", "ins_out_channels")
                head.ignore("type_dcn", "dcn_apply_to_all_conv")
                min_areas = head.get("strides", default=[4, 8, 16, 32, 64])
                _check_mask_feature(head, "mask_feature_head", towers.groups)
            _check_mask_feature(model, "mask_feat_head", towers.groups)
            selection = _selection(model)

        sizes = {}
        if variant == "v2":
            last = state["head.mask_feature_head.conv_pred.conv.weight"]
            sizes["kernel_size"], sizes["feature_width"] = last.shape[:2]
        elif variant == "solo":
            kernels = torch.cat(mmdet.take_levels(state, "head.conv_mask_list.{}.weight"))
            state["head.kernels"] = kernels.flatten(1)[None]
            state["head.biases"] = torch.cat(mmdet.take_levels(state, "head.conv_mask_list.{}.bias"))
        settings = SoloSettings(
            variant=variant,
            preprocess=given.preprocess,
            mean=given.mean,
            std=given.std,
            trunk=trunk,
            towers=towers,
            classes=classes,
            names=class_names(checkpoint, classes),
            grids=grids,
            min_areas=min_areas,
            selection=selection,
            **sizes,
        )
        return weights.load(Solo(settings), state, checkpoint, bgr=given.bgr)
