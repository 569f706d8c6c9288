"""MaX-DeepLab (Wang et al., 2021) as one graph. The default settings are MaX-DeepLab-S for COCO.

Each of K slots predicts a class and a mask, and the masks compete for every pixel. The canvas is R x R with
R = 16 n + 1, so a map at stride t has side (R - 1) / t + 1 and shares its corner pixels with the canvas.
"""

import math
from typing import Final, NamedTuple, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from deploycc.models.attention_layers import Conv, LooseNorm, Projection, channels_last
from deploycc.models.axial_attention import AxialPair, Bottleneck
from deploycc.models.dual_path import DualPathTransformer
from deploycc.models.normalize import Normalize
from deploycc.ops import Stage
from deploycc.ops.panoptic_merge import MAX_CLASSES, MAX_SLOTS, PanopticMerge
from deploycc.record import Record

MASK_STRIDE: Final = 4
_STRIDE = 16
_MAX_AXIS = 129  # Longer axes need local attention, which deeplab2 does not define.
_VOID_PRIOR = 0.9


class MaxDeepLabSettings(Record):
    size: int = Field(641, gt=_STRIDE)  # R
    classes: int = Field(133, ge=1, le=MAX_CLASSES)  # Without void. Things come first.
    things: int = Field(80, ge=0)

    stem: tuple[PositiveInt, PositiveInt, PositiveInt] = (64, 64, 128)
    # Of the stages at strides 4, 8, 16 and 16. A stage's blocks put out four times its filters.
    filters: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (64, 128, 256, 512)
    blocks: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (3, 4, 6, 3)
    heads: PositiveInt = 8
    span: PositiveInt = 255  # The tables of relative positions have 2 span - 1 rows.
    slots: int = Field(128, ge=1, le=MAX_SLOTS)  # K
    memory_channels: PositiveInt = 256
    transformer_filters: PositiveInt = 128
    feed_forward_channels: PositiveInt = 2048
    slot_head_channels: PositiveInt = 256
    pixel_head_channels: PositiveInt = 256
    mask_channels: PositiveInt = 128
    norm_eps: float = Field(1e-3, gt=0)

    class_threshold: float = Field(0.7, ge=0, le=1)
    pixel_threshold: float = Field(0.4, ge=0, le=1)
    thing_area: int = Field(100, ge=0)  # The fewest pixels of the canvas that a segment may have.
    stuff_area: int = Field(1600, ge=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        largest = (min(self.span, _MAX_AXIS) - 1) * _STRIDE + 1
        if self.size % _STRIDE != 1 or self.size > largest:
            raise ValueError(f"the size must be a multiple of {_STRIDE} plus 1, up to {largest}, not {self.size}")
        if self.things > self.classes:
            raise ValueError(f"there are {self.things} things among only {self.classes} classes")
        if any(n % self.heads for n in (*self.filters[2:], self.transformer_filters)):
            raise ValueError(f"the filters of the attention layers must divide into {self.heads} heads")
        widths = (self.stem[2], *(4 * n for n in self.filters))
        if list(widths) != sorted(set(widths)):
            raise ValueError(f"each stage must be wider than the one before, but their outputs have {widths} channels")
        return self


class Predictions(NamedTuple):
    class_logits: Tensor  # [B, K, classes + 1], void last
    mask_logits: Tensor  # [B, h, w, K] at MASK_STRIDE
    embeddings: Tensor  # [B, h, w, mask_channels] of unit length
    features: tuple[Tensor, ...]  # Of stages 3, 4 and 5 and of the decoder, for the auxiliary losses of training


def _stage(name: str, x: Tensor) -> Tensor:
    return Stage(name=name)(x)[0]


class _DecoderStage(nn.Module):
    """Doubles the resolution, adds the encoder's unactivated map and applies one block."""

    def __init__(self, inputs: int, filters: int) -> None:
        super().__init__()
        self.project, self.block = Conv(inputs, 4 * filters), Bottleneck(4 * filters, filters)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        larger = functional.interpolate(self.project(x.relu()), skip.shape[2:], mode="bilinear", align_corners=True)
        return self.block(larger + skip)


class MaxDeepLab(nn.Module):
    """images [B, 3, R, R], image_sizes [B, 2] -> count, boxes, scores, labels, segments [B, R, R]."""

    OUTPUTS = ("count", "boxes", "scores", "labels", "segments")

    def __init__(self, settings: MaxDeepLabSettings) -> None:
        super().__init__()
        self.settings = s = settings
        self.normalize = Normalize((127.5,) * 3, (127.5,) * 3)
        self.stem = nn.Sequential(
            Conv(3, s.stem[0], 3, 2), nn.ReLU(), Conv(*s.stem[:2], 3), nn.ReLU(), Conv(*s.stem[1:], 3)
        )
        f2, f3, f4, f5 = s.filters

        def axial(inputs: int, filters: int) -> Bottleneck:
            return Bottleneck(inputs, filters, attention=AxialPair(filters, s.heads, s.span))

        self.stage2, self.stage3 = (
            nn.Sequential(Bottleneck(inputs, f, 2), *(Bottleneck(4 * f, f) for _ in range(blocks - 1)))
            for inputs, f, blocks in ((s.stem[2], f2, s.blocks[0]), (4 * f2, f3, s.blocks[1]))
        )
        self.stage4 = nn.Sequential(Bottleneck(4 * f3, f4, 2), *(axial(4 * f4, f4) for _ in range(s.blocks[2] - 1)))
        # The last block is the decoder's first. A transformer follows each.
        self.stage5 = nn.ModuleList(axial(4 * f, f5) for f in (f4, *[f5] * s.blocks[3]))
        self.memory = nn.Parameter(torch.randn(s.slots, s.memory_channels))
        self.transformers = nn.ModuleList(
            DualPathTransformer(
                4 * f5, s.slots, s.memory_channels, s.transformer_filters, s.heads, s.feed_forward_channels
            )
            for _ in self.stage5
        )
        self.decoder = nn.ModuleList([_DecoderStage(4 * f5, f3), _DecoderStage(4 * f3, f2)])

        self.pixel_head = nn.Sequential(
            Conv(4 * f2, 4 * f2, 5, groups=4 * f2),
            nn.ReLU(),
            Conv(4 * f2, s.pixel_head_channels),
            nn.ReLU(),
            Conv(s.pixel_head_channels, s.mask_channels, bias=True),
        )
        hidden = s.slot_head_channels
        self.mask_head = nn.Sequential(
            Projection(s.memory_channels, hidden), nn.ReLU(), Projection(hidden, s.mask_channels)
        )
        self.class_head = nn.Sequential(
            Projection(s.memory_channels, hidden), nn.ReLU(), nn.Linear(hidden, s.classes + 1)
        )
        self.mask_norm = LooseNorm(1)
        # The odds of void that training starts from. They are part of the model, and of no checkpoint.
        void_prior = torch.zeros(s.classes + 1)
        void_prior[-1] = math.log(s.classes * _VOID_PRIOR / (1 - _VOID_PRIOR))
        self.void_prior: Tensor
        self.register_buffer("void_prior", void_prior, persistent=False)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.eps = s.norm_eps

    def encode(self, normalized: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The unactivated maps at strides 4, 8 and 16, before the first transformer."""
        stride4 = _stage("features/stage2", self.stage2(self.stem(normalized)))
        stride8 = _stage("features/stage3", self.stage3(stride4))
        return stride4, stride8, _stage("features/stage4", self.stage4(stride8))

    def predict(self, normalized: Tensor) -> Predictions:
        """The dense layers, for images of any size with sides of 16 n + 1."""
        batch, slots = normalized.shape[0], self.settings.slots
        stride4, stride8, stride16 = self.encode(normalized)
        pixels, memory = stride16, self.memory.repeat(batch, 1)
        for block, transformer in zip(self.stage5, self.transformers, strict=True):
            pixels, memory = transformer(block(pixels), memory)
        pixels = _stage("features/stage5", pixels)
        decoded = _stage("features/decoder", self.decoder[1](self.decoder[0](pixels, stride8), stride4).relu())

        embeddings = channels_last(self.pixel_head(decoded))
        embeddings = embeddings / torch.linalg.vector_norm(embeddings, dim=3, keepdim=True).clamp_min(1e-6)
        kernels = self.mask_head(memory).view(batch, slots, -1)
        products = embeddings.flatten(1, 2) @ kernels.transpose(1, 2)
        mask_logits = self.mask_norm(products.view(batch, 1, -1)).view(*embeddings.shape[:3], slots)
        class_logits = self.class_head(memory).view(batch, slots, -1) + self.void_prior
        return Predictions(
            _stage("heads/classes", class_logits),
            _stage("heads/masks", mask_logits),
            embeddings,
            (stride8, stride16, pixels, decoded),
        )

    def forward(self, images: Tensor, image_sizes: Tensor) -> tuple[Tensor, ...]:
        s = self.settings
        found = self.predict(_stage("input", self.normalize(images, image_sizes)))
        merge = PanopticMerge(
            things=s.things,
            stride=MASK_STRIDE,
            class_threshold=s.class_threshold,
            pixel_threshold=s.pixel_threshold,
            thing_area=s.thing_area,
            stuff_area=s.stuff_area,
        )
        return tuple(merge(found.class_logits, found.mask_logits))
