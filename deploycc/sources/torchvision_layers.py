"""Read torchvision's R-CNN parts into ops and exportable layers."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

from deploycc.errors import InputError
from deploycc.models.normalize import Normalize
from deploycc.models.rcnn import RoiBranch, level_areas
from deploycc.ops import BoxCoding, Proposals, PyramidRoiAlign


def require_stock(part: object, stock: type, name: str) -> None:
    """Ops stand in for this part, so whatever the user changed in its behaviour would be lost silently."""
    if not isinstance(part, stock):
        change = f"is a {type(part).__name__}"
    elif getattr(part, "_forward_hooks", None) or getattr(part, "_forward_pre_hooks", None):
        change = "has forward hooks"
    else:
        methods = [key for key, value in vars(stock).items() if callable(value) and not key.startswith("__")]
        changed = [m for m in methods if m in vars(part) or getattr(type(part), m) is not getattr(stock, m)]
        if not changed:
            return
        change = f"overrides {', '.join(changed)}"
    raise InputError(
        f"{name} {change}, and deploycc reproduces only torchvision's own {stock.__name__} there. "
        "Use the stock class; the backbone and the heads may be anything."
    )


def exportable(module: nn.Module) -> nn.Module:
    """A copy in which frozen batch norm is ordinary batch norm, which the exporter folds into convolutions."""
    module = copy.deepcopy(module)
    for name, frozen in list(module.named_modules(remove_duplicate=False)):
        if type(frozen) is FrozenBatchNorm2d and not frozen._forward_hooks:
            norm = nn.BatchNorm2d(len(frozen.weight), eps=1e-30)  # PyTorch refuses eps 0; this rounds away.
            norm.load_state_dict({**frozen.state_dict(), "running_var": frozen.running_var + frozen.eps})
            module.set_submodule(name, norm.eval())
    return module


class StackedRpnHead(nn.Module):
    """Logits and deltas of each level as one tensor. For the stock head they are also one convolution."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        parts = [head.cls_logits, head.bbox_pred] if type(head) is RPNHead else []
        self.fused = bool(parts) and all(_is_plain_pointwise(part) for part in parts) and not head._forward_hooks
        if self.fused:
            joint = nn.Conv2d(parts[0].in_channels, sum(part.out_channels for part in parts), 1)
            joint.load_state_dict({key: torch.cat([getattr(p, key) for p in parts]) for key in ("weight", "bias")})
            head = nn.Sequential(head.conv, joint)
        self.head = head

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        if self.fused:
            return [self.head(feature) for feature in features]
        return [torch.cat(pair, 1) for pair in zip(*self.head(features), strict=True)]


def _is_plain_pointwise(conv: nn.Module) -> bool:
    return (
        type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)
        and conv.bias is not None
        and not (conv._forward_hooks or conv._forward_pre_hooks)
    )


def normalize(transform: Any) -> Normalize:
    mean, std = ([255.0 * value for value in values] for values in (transform.image_mean, transform.image_std))
    return Normalize(mean, std)


def box_coding(coder: Any, min_side: float) -> BoxCoding:
    return BoxCoding(weights=coder.weights, max_growth=coder.bbox_xform_clip, min_side=min_side)


def proposals(rpn: Any) -> Proposals:
    return Proposals(
        cell_anchors=tuple(level.tolist() for level in rpn.anchor_generator.cell_anchors),
        pre_nms_top_k=rpn.pre_nms_top_n(),
        post_nms_top_k=rpn.post_nms_top_n(),
        iou_threshold=rpn.nms_thresh,
        min_score=rpn.score_thresh,
        coding=box_coding(rpn.box_coder, rpn.min_size),
    )


def roi_branch(pool: MultiScaleRoIAlign, feature_names: list[str], *head: nn.Module) -> RoiBranch:
    """`pool` must have run once, which is when it works out its scales."""
    levels = [name for name in feature_names if name in pool.featmap_names]
    areas: tuple[float, ...] = (0.0,)
    if len(levels) > 1:
        areas = level_areas(lambda area: pool.map_levels([torch.tensor([[0, 0, area, 1]])]))
    if len(areas) > len(levels):
        raise InputError(
            f"RoI pooling has the scales {pool.scales}, which skip a level, so torchvision pools zeros for "
            "some boxes. Pool from feature maps whose strides double."
        )
    op = PyramidRoiAlign(
        size=pool.output_size,
        scales=pool.scales[: len(areas)],
        level_areas=areas,
        samples=max(pool.sampling_ratio, 0),
    )
    return RoiBranch(levels[: len(areas)], op, exportable(nn.Sequential(*head)))
