"""What MMDetection's single-stage models share: a ResNet, an FPN, and towers with GroupNorm."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import nn

from deploycc.checkpoints.mmdet_config import Section
from deploycc.checkpoints.read import Checkpoint, State, count_layers, load_state
from deploycc.checkpoints.resnet import trunk_of
from deploycc.errors import InputError, first_line
from deploycc.models.towers import Towers
from deploycc.models.trunk import Trunk

Levels = Literal["P2-P6", "P3-P7"]


def renamed(checkpoint: Checkpoint, levels: Levels, head: Mapping[str, str]) -> State:
    """The weights under our names. `head` has the family's own patterns and replacements, applied in turn."""
    if deformable := next((name for name in checkpoint.state if re.search(r"conv\d?_offset", name)), None):
        raise InputError(
            f"{checkpoint.path} uses deformable convolution ({deformable}), which is not supported. "
            "Use the model's variant without DCN."
        )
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

    def rename(name: str) -> str:
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): value for name, value in checkpoint.state.items()}


def take_levels(state: State, pattern: str) -> list[torch.Tensor]:
    """Remove and return the weights that `pattern` names for levels 0 to 4."""
    return [state.pop(pattern.format(level)) for level in range(5)]


@contextmanager
def reading(checkpoint: Checkpoint, title: str) -> Iterator[None]:
    """Report a missing weight, or a config value of the wrong kind, as the user's input."""
    try:
        yield
    except KeyError as error:
        raise InputError(
            f"{checkpoint.path} is not {title} on a ResNet or ResNeXt with an FPN: it has no weight like {error}. "
            "Other backbones and necks are not supported."
        ) from None
    except (TypeError, ValueError) as error:
        cause = " ".join(str(error).splitlines()[1:3]).split("[type")[0].strip() or first_line(error)
        raise InputError(
            f"The config of {checkpoint.path} has a value that is not supported ({cause}). Correct it."
        ) from None


def read_trunk(model: Section, state: State, levels: Levels) -> Trunk:
    with model.section("backbone") as backbone:
        backbone.require("type", "ResNet", "ResNeXt")
        fixed: dict[str, Any] = {
            "num_stages": 4,
            "out_indices": [0, 1, 2, 3],
            "strides": [1, 2, 2, 2],
            "dilations": [1] * 4,
        }
        for key, value in (fixed | {"deep_stem": False, "avg_down": False, "in_channels": 3}).items():
            backbone.require(key, value)
        for key in ("conv_cfg", "dcn", "plugins", "gcb", "gen_attention"):
            backbone.require(key, None)
        backbone.ignore("stage_with_dcn", "stage_with_gcb", "stage_with_gen_attention", "zero_init_residual")
        backbone.ignore("base_width", "base_channels", "stem_channels")  # The weights show these.
        with backbone.section("norm_cfg", {}) as norm:
            norm.require("type", "BN", "BN2d", "SyncBN", "MMSyncBN")
            norm.ignore("momentum")
            eps = norm.get("eps", default=1e-5)
        caffe = backbone.require("style", "pytorch", "caffe") == "caffe"
        trunk = trunk_of(state, levels=levels, stride_first=caffe, norm_eps=eps)
        backbone.agree(depth=2 + sum(trunk.blocks) * (3 if trunk.bottleneck else 2), groups=trunk.groups)

    with model.section("neck") as neck:
        strided = levels == "P3-P7"
        for key, value in {"type": "FPN", "num_outs": 5, "conv_cfg": None, "norm_cfg": None}.items():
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
    return trunk


def read_groups(owner: Section) -> int:
    owner.require("conv_cfg", None)
    with owner.section("norm_cfg", {"num_groups": 32}) as norm:
        norm.require("type", "GN")
        norm.require("eps", 1e-5)
        return norm.get("num_groups")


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


def load(module: nn.Module, state: State, checkpoint: Checkpoint, *, bgr: bool) -> nn.Module:
    """Our modules take red first, so a trunk that took blue first has its first weights reversed."""
    first = "backbone.body.conv1.weight"
    state = state | {first: state[first].flip(1)} if bgr else state
    load_state(
        module,
        state,
        checkpoint.path,
        "A head or backbone with other layers than its framework's own is not supported.",
    )
    return module
