"""SOLO, Decoupled SOLO and SOLOv2 (Wang et al., 2020). Heads name their weights as MMDetection does.

Each pyramid level is cut into an S x S grid, and a *cell* predicts class scores and one mask. Cells are numbered by
level, row and column. A head returns what masks are made from, and `MaskNms` makes only those of candidates.
"""

from collections.abc import Sequence
from typing import Literal, Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn

from deploycc.bundle.manifest import Preprocess
from deploycc.models.normalize import Normalize
from deploycc.models.towers import Towers, by_location, resized, with_coordinates
from deploycc.models.trunk import Trunk, pyramid_of
from deploycc.ops import MaskNms, Stage
from deploycc.ops.mask_makers import DynamicMasks, MaskMaker, ProductMasks
from deploycc.ops.mask_nms import MaskSelection
from deploycc.record import Record

Levels = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt, PositiveInt]
MASK_STRIDE = 4
PAD_MULTIPLE = 32  # The heads take each level to be exactly half the size of the one before.


class SoloSettings(Record):
    variant: Literal["solo", "decoupled", "decoupled-light", "v2"]
    preprocess: Preprocess
    mean: tuple[float, float, float] = (123.675, 116.28, 103.53)  # Red, green, blue.
    std: tuple[float, float, float] = (58.395, 57.12, 57.375)
    trunk: Trunk = Trunk()
    towers: Towers = Towers()
    classes: PositiveInt = 80
    names: tuple[str, ...] = ()  # Of the classes, if the checkpoint had them.
    grids: Levels = (40, 36, 24, 16, 12)
    min_areas: Levels = (8, 8, 16, 32, 32)  # A level's masks need more pixels than this, at stride 4.
    feature_width: PositiveInt = 128  # SOLOv2 only: of the layers that make the mask feature,
    kernel_size: PositiveInt = 256  # and of that feature itself.
    selection: MaskSelection = MaskSelection()

    @model_validator(mode="after")
    def _whole_levels(self) -> Self:
        sides = self.preprocess.largest_canvas() if self.preprocess.fixed_size else (self.preprocess.pad_multiple,)
        if any(side % PAD_MULTIPLE for side in sides):
            raise ValueError(f"SOLO needs images that are padded to a multiple of {PAD_MULTIPLE}")
        return self


def _head_inputs(pyramid: Sequence[Tensor]) -> list[Tensor]:
    """P2 at the size of P3, and P6 at that of P5: strides 8, 8, 16, 32 and 32."""
    p2, p3, p4, p5, p6 = pyramid
    return [resized(p2, *p3.shape[2:]), p3, p4, p5, resized(p6, *p5.shape[2:])]


def _doubled(features: Tensor) -> Tensor:
    return resized(features, 2 * features.shape[2], 2 * features.shape[3])


class _Head(nn.Module):
    maker: MaskMaker

    def __init__(self, settings: SoloSettings) -> None:
        super().__init__()
        self.grids = settings.grids
        self.cls_convs = settings.towers.tower(settings.trunk.channels)
        self.conv_cls = settings.towers.output(settings.classes)

    def classify(self, on_grids: Sequence[Tensor]) -> list[Tensor]:
        """Features [B, C, S, S] -> class logits [B, classes, S, S], for each level."""
        return [self.conv_cls(self.cls_convs(features)) for features in on_grids]

    def to_grids(self, levels: Sequence[Tensor]) -> list[Tensor]:
        return [resized(features, grid, grid) for features, grid in zip(levels, self.grids, strict=True)]


class SoloHead(_Head):
    """A cell's mask is one output channel of its level's 1 x 1 convolution: a dynamic mask with a fixed kernel."""

    def __init__(self, settings: SoloSettings) -> None:
        super().__init__(settings)
        cells = tuple(grid * grid for grid in settings.grids)
        self.maker = DynamicMasks(groups=cells, biased=True)
        self.mask_convs = settings.towers.tower(settings.trunk.channels + 2)
        self.kernels = nn.Parameter(0.01 * torch.randn(1, sum(cells), settings.towers.width))
        self.biases = nn.Parameter(torch.zeros(sum(cells)))

    def forward(self, pyramid: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        levels = _head_inputs(pyramid)
        features = [_doubled(self.mask_convs(with_coordinates(level))) for level in levels]
        return self.classify(self.to_grids(levels)), [self.kernels, *features, self.biases]


class DecoupledHead(_Head):
    """A cell's mask is the product of a map for its row and one for its column."""

    def __init__(self, settings: SoloSettings) -> None:
        super().__init__(settings)
        towers, channels = settings.towers, settings.trunk.channels
        self.maker, self.light = ProductMasks(grids=settings.grids), settings.variant == "decoupled-light"
        if self.light:
            self.mask_convs = towers.tower(channels + 2)
        else:
            self.mask_convs_x, self.mask_convs_y = towers.tower(channels + 1), towers.tower(channels + 1)
        self.conv_mask_list_x = nn.ModuleList(map(towers.output, settings.grids))
        self.conv_mask_list_y = nn.ModuleList(map(towers.output, settings.grids))

    def forward(self, pyramid: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        levels, size = _head_inputs(pyramid), pyramid[0].shape[2:]
        rows, columns = [], []
        for at, level in enumerate(levels):
            if self.light:
                across = down = _doubled(self.mask_convs(with_coordinates(level)))
            else:
                across = _doubled(self.mask_convs_x(with_coordinates(level, [3])))
                down = _doubled(self.mask_convs_y(with_coordinates(level, [2])))
            y, x = self.conv_mask_list_y[at](down).sigmoid(), self.conv_mask_list_x[at](across).sigmoid()
            rows.append(resized(y, *size) if at > 1 else y)  # The first two are at stride 4 already.
            columns.append(resized(x, *size) if at > 1 else x)
        return self.classify(self.to_grids(levels)), [torch.cat(rows, 1), torch.cat(columns, 1)]


class MaskFeature(nn.Module):
    """P2 to P5, each brought to stride 4 by rounds of a layer and a doubling, and summed."""

    def __init__(self, settings: SoloSettings) -> None:
        super().__init__()
        layer, width = settings.towers.layer, settings.feature_width
        self.convs_all_levels = nn.ModuleList()
        for level in range(4):
            inputs = settings.trunk.channels + 2 * (level == 3)
            rounds = {f"conv{at}": layer(width if at else inputs, width) for at in range(max(level, 1))}
            self.convs_all_levels.append(nn.ModuleDict(rounds))
        self.conv_pred = layer(width, settings.kernel_size, kernel=1)

    def forward(self, pyramid: Sequence[Tensor]) -> Tensor:
        parts = []
        for level, rounds in enumerate(self.convs_all_levels):
            features = with_coordinates(pyramid[level]) if level == 3 else pyramid[level]
            for at, layer in enumerate(rounds.children()):
                features = resized(layer(features), *pyramid[level - at - 1].shape[2:]) if level else layer(features)
            parts.append(features)
        return self.conv_pred(sum(parts[1:], parts[0]))


class Solov2Head(_Head):
    """A cell predicts a 1 x 1 kernel, which makes its mask from one feature map at stride 4."""

    def __init__(self, settings: SoloSettings) -> None:
        super().__init__(settings)
        self.maker = DynamicMasks(groups=(sum(grid * grid for grid in settings.grids),))
        self.kernel_convs = settings.towers.tower(settings.trunk.channels + 2)
        self.conv_kernel = settings.towers.output(settings.kernel_size)
        self.mask_feature_head = MaskFeature(settings)

    def forward(self, pyramid: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        # The coordinates are resized with the features, so on a grid they do not reach -1 and 1.
        on_grids = self.to_grids([*map(with_coordinates, _head_inputs(pyramid))])
        kernels = torch.cat([by_location(self.conv_kernel(self.kernel_convs(grid))) for grid in on_grids], 1)
        return self.classify([grid[:, :-2] for grid in on_grids]), [kernels, self.mask_feature_head(pyramid)]


def peaks(logits: Tensor) -> Tensor:
    """[B, classes, S, S] -> scores [B, S S, classes]; 0 where the cell above, left or above left has a higher one."""
    scores = logits.float().sigmoid()
    highest = nn.functional.max_pool2d(scores, 2, stride=1, padding=1)[:, :, :-1, :-1]
    return by_location(torch.where(highest == scores, scores, 0.0))


class Solo(nn.Module):
    """images [B, 3, H, W], image_sizes [B, 2] -> count, boxes, scores, labels, masks [B, K, H / 4, W / 4]."""

    OUTPUTS = ("count", "boxes", "scores", "labels", "masks")

    def __init__(self, settings: SoloSettings) -> None:
        super().__init__()
        self.settings = settings
        self.normalize = Normalize(settings.mean, settings.std)
        self.backbone = settings.trunk.build()
        heads: dict[str, type[_Head]] = {"solo": SoloHead, "v2": Solov2Head}
        self.head = heads.get(settings.variant, DecoupledHead)(settings)

    def dense(self, images: Tensor, image_sizes: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Each level's class logits, and the inputs of the head's `maker`. Training starts from these."""
        return self.head([*pyramid_of(self.normalize, self.backbone, images, image_sizes).values()])

    def forward(self, images: Tensor, image_sizes: Tensor) -> tuple[Tensor, ...]:
        logits, ingredients = self.dense(images, image_sizes)
        scores = torch.cat([peaks(*Stage(name=f"classes/{at}")(level)) for at, level in enumerate(logits)], 1)
        ingredients = [
            Stage(name=f"mask_head/{at}")(part)[0] if part.ndim == 4 else part for at, part in enumerate(ingredients)
        ]
        settings = self.settings
        nms = MaskNms(
            maker=self.head.maker,
            selection=settings.selection,
            min_areas=tuple(zip((grid * grid for grid in settings.grids), settings.min_areas, strict=True)),
            stride=MASK_STRIDE,
            side_multiple=PAD_MULTIPLE // MASK_STRIDE,
        )
        return tuple(nms(scores, *ingredients))
