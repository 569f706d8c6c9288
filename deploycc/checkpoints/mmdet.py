"""What MMDetection's models share: a ResNet, an FPN, norm layers, NMS, and towers with GroupNorm."""

from collections.abc import Mapping
from typing import Any

import torch

from deploycc.checkpoints import weights
from deploycc.checkpoints.read import Checkpoint, State, count_layers
from deploycc.checkpoints.resnet import trunk_of
from deploycc.checkpoints.section import Section
from deploycc.errors import InputError
from deploycc.models.built_rcnn import Normalization
from deploycc.models.towers import Towers
from deploycc.models.trunk import Levels, Trunk

_EPS = 1e-5


def renamed(checkpoint: Checkpoint, levels: Levels, head: Mapping[str, str]) -> State:
    """The weights under our names. `head` has the family's own patterns and replacements, applied in turn."""
    strided = {
        r"^neck\.fpn_convs\.3\.conv": "backbone.fpn.extra_blocks.p6",
        r"^neck\.fpn_convs\.4\.conv": "backbone.fpn.extra_blocks.p7",
    }
    rules = {
        r"^backbone\.": "backbone.body.",
        **(strided if levels == "P3-P7" else {}),
        r"^neck\.lateral_convs\.(\d)\.conv": r"backbone.fpn.inner_blocks.\1.0",
        r"^neck\.fpn_convs\.(\d)\.conv": r"backbone.fpn.layer_blocks.\1.0",
        **head,
    }
    return weights.renamed(checkpoint, rules)


def take_levels(state: State, pattern: str) -> list[torch.Tensor]:
    """Remove and return the weights that `pattern` names for levels 0 to 4."""
    return [state.pop(pattern.format(level)) for level in range(5)]


def read_norm(owner: Section, default: Any = None) -> tuple[Normalization, float]:
    """The kind of `owner`'s norm layers, and their eps."""
    if (owner.get("norm_cfg", default=None) or default) is None:
        return "none", _EPS
    with owner.section("norm_cfg", default) as norm:
        norm.ignore("momentum")
        grouped = norm.require("type", "BN", "BN2d", "SyncBN", "MMSyncBN", "GN") == "GN"
        return norm.get("num_groups") if grouped else "batch", norm.get("eps", default=_EPS)


def read_plain_norm(owner: Section, default: Any = None) -> Normalization:
    """For parts other than the backbone, where eps cannot be changed."""
    kind, eps = read_norm(owner, default)
    if eps != _EPS:
        raise InputError(f"The config's {owner.name}.norm_cfg.eps is {eps}, which is not supported. It must be {_EPS}.")
    return kind


def read_nms(owner: Section) -> float:
    with owner.section("nms") as nms:
        nms.require("type", "nms")
        nms.require("class_agnostic", False)
        return nms.get("iou_thr", "iou_threshold")


def read_trunk(model: Section, state: State, levels: Levels) -> Trunk:
    """For a family whose backbone has batch norm, and whose neck has none."""
    trunk, *norms = read_backbone(model, state, levels)
    if norms != ["batch", "none"]:
        raise InputError("GroupNorm in the backbone, or a norm_cfg in the neck, is supported only in an R-CNN.")
    return trunk


def read_backbone(model: Section, state: State, levels: Levels) -> tuple[Trunk, Normalization, Normalization]:
    """The trunk, its norm and the pyramid's."""
    with model.section("backbone") as backbone:
        backbone.require("type", "ResNet", "ResNeXt")
        usual = {"num_stages": 4, "out_indices": [0, 1, 2, 3], "strides": [1, 2, 2, 2], "dilations": [1] * 4}
        single: dict[str, dict[str, Any]] = {
            "C4": {"num_stages": 3, "out_indices": [2], "strides": [1, 2, 2], "dilations": [1] * 3},
            "DC5": {"out_indices": [3], "strides": [1, 2, 2, 1], "dilations": [1, 1, 1, 2]},
        }
        for key, value in (usual | {"deep_stem": False, "avg_down": False, "in_channels": 3}).items():
            backbone.require(key, single.get(levels, {}).get(key, value), default=value)
        for key in ("conv_cfg", "dcn", "plugins", "gcb", "gen_attention"):
            backbone.require(key, None)
        backbone.ignore("stage_with_dcn", "stage_with_gcb", "stage_with_gen_attention", "zero_init_residual")
        backbone.ignore("base_width", "base_channels", "stem_channels")  # The weights show these.
        norm, eps = read_norm(backbone, {"type": "BN"})
        caffe = backbone.require("style", "pytorch", "caffe") == "caffe"
        trunk = trunk_of(state, levels=levels, stride_first=caffe, norm_eps=eps)
        backbone.agree(depth=trunk.depth, groups=trunk.groups)
    if levels in single:
        model.require("neck", None)
        return trunk, norm, "none"

    with model.section("neck") as neck:
        strided = levels == "P3-P7"
        for key, value in {"type": "FPN", "num_outs": 5, "conv_cfg": None}.items():
            neck.require(key, value)
        neck.require("start_level", int(strided), default=0)
        neck.require("end_level", -1, 3)
        neck.require("upsample_cfg", {"mode": "nearest"})
        neck.require("act_cfg", None)
        neck.require("activation", None)
        neck.ignore("in_channels", "out_channels", "no_norm_on_lateral")
        if neck.require("add_extra_convs", *(("on_output", True) if strided else (False,)), default=False) is True:
            neck.require("extra_convs_on_inputs", False, default=True)
        neck.ignore("extra_convs_on_inputs")
        neck.require("relu_before_extra_convs", *((True,) if strided else (False, True)), default=False)
        return trunk, norm, read_plain_norm(neck)


def read_groups(owner: Section) -> int:
    owner.require("conv_cfg", None)
    if not isinstance(groups := read_plain_norm(owner, {"type": "GN", "num_groups": 32}), int):
        raise InputError(f"The config's {owner.name}.norm_cfg.type is not supported. It must be 'GN'.")
    return groups


def read_towers(head: Section, state: State) -> Towers:
    towers = Towers(
        width=len(state["head.cls_convs.0.conv.weight"]),
        depth=count_layers(state, "head.cls_convs.{}.conv.weight"),
        groups=read_groups(head),
        bias="head.cls_convs.0.conv.bias" in state,
    )
    head.agree(stacked_convs=towers.depth, feat_channels=towers.width, seg_feat_channels=towers.width)
    head.ignore("in_channels", "conv_bias", "test_cfg")  # Building the model overwrites the last with its own.
    return towers
