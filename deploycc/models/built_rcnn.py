"""The R-CNN of Detectron2 and MMDetection, built from settings. What differs between them is data here."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Literal

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from deploycc.bundle.manifest import Preprocess
from deploycc.models.normalize import Normalize
from deploycc.models.rcnn import Rcnn, RoiBranch
from deploycc.models.trunk import Norm, Trunk
from deploycc.ops import BoxNms, Proposals, PyramidRoiAlign
from deploycc.record import Record

Normalization = Literal["none", "batch"] | PositiveInt  # A number is GroupNorm's groups.


def norm_layer(kind: Normalization) -> Norm | None:
    return None if kind == "none" else nn.BatchNorm2d if kind == "batch" else partial(nn.GroupNorm, kind)


class Head(Record):
    """3 x 3 convolutions on pooled RoIs, and then a box head's linear layers or a mask head's upsampling."""

    pool: PyramidRoiAlign
    convs: tuple[int, ...]
    norm: Normalization
    hidden: tuple[int, ...]
    averaged: bool = False  # Whether a box head takes the mean over the RoI, in place of flattening it.
    outputs: int  # Classes and the background, or masks.


class RcnnSettings(Record):
    preprocess: Preprocess
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    trunk: Trunk
    trunk_norm: Normalization
    pyramid_norm: Normalization = "none"
    rpn_convs: tuple[int, ...]
    proposals: Proposals
    box_head: Head
    box_nms: BoxNms
    drops_empty: bool
    mask_head: Head | None
    mask_threshold: float = 0.5
    names: tuple[str, ...] = ()

    @property
    def mask_size(self) -> int | None:
        """Upsampling doubles the pooled size, which a C4 model's last stage has halved."""
        if self.mask_head is None:
            return None
        side = self.mask_head.pool.size[0]
        return 2 * (-(-side // 2) if self.trunk.levels == "C4" else side)


def _convs(channels: int, widths: Sequence[int], norm: Norm | None = None) -> nn.Sequential:
    def layer(inputs: int, outputs: int) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=norm is None)
        return nn.Sequential(OrderedDict(conv=conv, norm=norm(outputs) if norm else nn.Identity(), relu=nn.ReLU()))

    return nn.Sequential(*map(layer, (channels, *widths), widths))


class _RpnHead(nn.Module):
    def __init__(self, channels: int, widths: Sequence[int], anchors: int) -> None:
        super().__init__()
        self.convs, self.out = _convs(channels, widths), nn.Conv2d(widths[-1], 5 * anchors, 1)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        return [self.out(self.convs(feature)) for feature in features]


class _BoxHead(nn.Module):
    def __init__(self, head: Head, channels: int, pixels: int) -> None:
        super().__init__()
        self.convs, self.averaged = _convs(channels, head.convs, norm_layer(head.norm)), head.averaged
        widths = ((channels, *head.convs)[-1] * (1 if head.averaged else pixels), *head.hidden)
        self.fcs = nn.ModuleList(map(nn.Linear, widths, head.hidden))
        self.scores, self.deltas = nn.Linear(widths[-1], head.outputs), nn.Linear(widths[-1], 4 * head.outputs)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        x = self.convs(pooled)
        x = x.mean((2, 3)) if self.averaged else x.flatten(1)
        for layer in self.fcs:
            x = layer(x).relu()
        return self.scores(x), self.deltas(x)


def _mask_head(head: Head, channels: int) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        convs=_convs(channels, head.convs, norm_layer(head.norm)),
        upsample=nn.ConvTranspose2d((channels, *head.convs)[-1], head.hidden[0], 2, stride=2),
        relu=nn.ReLU(),
        logits=nn.Conv2d(head.hidden[0], head.outputs, 1),
    )
    return nn.Sequential(layers)


class BuiltRcnn(Rcnn):
    def __init__(self, settings: RcnnSettings) -> None:
        trunk, box, mask = settings.trunk, settings.box_head, settings.mask_head
        norm, c4 = norm_layer(settings.trunk_norm) or nn.Identity, trunk.levels == "C4"
        channels = trunk.channels if trunk.levels == "P2-P6" else trunk.outputs[3]  # Where the heads start.
        height, width = (-(-side // (1 + c4)) for side in box.pool.size)

        def branch(head: Head, layers: nn.Module) -> RoiBranch:
            return RoiBranch([*map(str, range(len(head.pool.scales)))], head.pool, layers)

        super().__init__(
            normalize=Normalize(settings.mean, settings.std),
            backbone=trunk.build(norm, norm_layer(settings.pyramid_norm)),
            rpn_head=_RpnHead(trunk.outputs[2] if c4 else channels, settings.rpn_convs, settings.proposals.per_cell),
            proposals=settings.proposals,
            box_branch=branch(box, _BoxHead(box, channels, height * width)),
            box_nms=settings.box_nms,
            mask_branch=branch(mask, _mask_head(mask, channels)) if mask else None,
            shared_head=trunk.stage(3, norm) if c4 else None,
            drops_empty=settings.drops_empty,
        )
        self.settings = settings
