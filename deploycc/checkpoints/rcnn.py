"""What reading a Detectron2 R-CNN and an MMDetection one share, once their weights have `BuiltRcnn`'s names.

Until `load`, a C4 model's last stage keeps its place in the trunk, and the RPN's outputs are `logits` and `deltas`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deploycc.checkpoints import weights
from deploycc.checkpoints.read import Checkpoint, State, count_layers
from deploycc.errors import InputError
from deploycc.models.built_rcnn import BuiltRcnn, Head, Normalization, RcnnSettings
from deploycc.models.rcnn import level_areas
from deploycc.models.trunk import Levels
from deploycc.ops import PyramidRoiAlign

BOX, MASK = "box_branch.head", "mask_branch.head"


def strides_of(levels: Levels) -> tuple[int, ...]:
    """Of the maps that the RPN reads. RoIs are pooled from the first four."""
    return (4, 8, 16, 32, 64) if levels == "P2-P6" else (16,)


def longer_than(side: float) -> float:
    """Both frameworks keep a proposal whose sides are above a size. This is the least side that is."""
    return max(float(np.nextafter(np.float32(side), np.float32(np.inf))), 1e-30) if side >= 0 else 0.0


def cell_anchors(shapes: Sequence[tuple[float, float]], centre: float) -> list[list[float]]:
    """From each anchor's size and its ratio of height to width."""
    halves = [(size / ratio**0.5 / 2, size * ratio**0.5 / 2) for size, ratio in shapes]
    return [[centre - x, centre - y, centre + x, centre + y] for x, y in halves]


def check_anchors(state: State, anchors: Sequence[Sequence[object]], levels: Levels, keys: str) -> None:
    wanted, given = [len(state["rpn_head.logits.weight"])] * len(strides_of(levels)), [*map(len, anchors)]
    if given != wanted:
        raise InputError(
            f"The weights have {wanted} anchors a cell, by level, but the config gives {given}. "
            f"Set {keys} as in training."
        )


def pool(levels: Levels, level_of: Callable[[Tensor], Tensor], size: int, **convention: Any) -> PyramidRoiAlign:
    """`level_of` is the framework's formula: from a box's side to its level, counted from the finest."""
    scales = [1 / stride for stride in strides_of(levels)[:4]]
    areas = level_areas(lambda area: level_of(area.sqrt()).clamp(0, len(scales) - 1))
    return PyramidRoiAlign(size=(size, size), scales=scales, level_areas=areas, **convention)


def widths(state: State, pattern: str) -> tuple[int, ...]:
    return tuple(len(state[pattern.format(i)]) for i in range(count_layers(state, pattern)))


def head_of(state: State, name: str, pooling: PyramidRoiAlign, norm: Normalization, **more: bool) -> Head:
    return Head(
        pool=pooling,
        convs=widths(state, f"{name}.convs.{{}}.conv.weight"),
        norm=norm,
        hidden=widths(state, f"{BOX}.fcs.{{}}.weight") if name == BOX else (state[f"{MASK}.upsample.weight"].shape[1],),
        outputs=len(state[f"{name}.{'scores' if name == BOX else 'logits'}.weight"]),
        **more,
    )


def load(settings: RcnnSettings, state: State, checkpoint: Checkpoint, *, bgr: bool) -> nn.Module:
    state, classes = dict(state), settings.box_head.outputs - 1
    for kind in ("weight", "bias"):
        state[f"rpn_head.out.{kind}"] = torch.cat([state.pop(f"rpn_head.{to}.{kind}") for to in ("logits", "deltas")])
        # Deltas that all classes share are repeated for each, and the background gets zeros.
        deltas = state[f"{BOX}.deltas.{kind}"]
        by_class = [deltas] * (classes if len(deltas) == 4 else 1)
        state[f"{BOX}.deltas.{kind}"] = torch.cat([*by_class, torch.zeros_like(deltas[:4])])
    if settings.mask_head and settings.mask_head.outputs not in (1, classes):
        raise InputError(
            f"{checkpoint.path} has masks for {settings.mask_head.outputs} classes and boxes for {classes}, "
            "which is not supported. Give both heads the same number of classes."
        )
    if settings.trunk.levels == "C4":
        state = {name.replace("backbone.body.layer4", "shared_head"): value for name, value in state.items()}
    return weights.load(BuiltRcnn(settings), state, checkpoint, bgr=bgr)
