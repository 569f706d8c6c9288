"""A ResNet or ResNeXt with or without an FPN, from torchvision's blocks. Every family with a ResNet uses it."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Literal

from torch import Tensor, nn
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from deploycc.models.normalize import Normalize
from deploycc.ops import Stage
from deploycc.record import Record

Norm = Callable[..., nn.Module]
# A pyramid whose P6 subsamples P5, or whose P6 and P7 are strided convolutions on it. Or one map at stride 16: the
# third stage's, or the fourth's, which is then dilated.
Levels = Literal["P2-P6", "P3-P7", "C4", "DC5"]


class Trunk(Record):
    stem: int = 64
    widths: tuple[int, int, int, int] = (64, 128, 256, 512)  # A bottleneck gives four times as many channels.
    blocks: tuple[int, int, int, int] = (3, 4, 6, 3)
    bottleneck: bool = True
    groups: int = 1
    group_width: int = 64  # Of the 3 x 3 convolutions, in a stage of width 64.
    stride_first: bool = False  # Whether a bottleneck strides in its first 1 x 1 convolution, as Caffe's did.
    norm_eps: float = 1e-5
    channels: int = 256  # Of every pyramid level.
    levels: Levels = "P2-P6"

    @property
    def depth(self) -> int:
        return 2 + sum(self.blocks) * (3 if self.bottleneck else 2)

    @property
    def outputs(self) -> list[int]:
        """The channels that each stage gives."""
        return [width * (4 if self.bottleneck else 1) for width in self.widths]

    def build(self, norm: Norm = nn.BatchNorm2d, pyramid_norm: Norm | None = None) -> nn.Module:
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=nn.Conv2d(3, self.stem, 7, stride=2, padding=3, bias=False),
            bn1=norm(self.stem, eps=self.norm_eps),
            relu=nn.ReLU(inplace=True),
            maxpool=nn.MaxPool2d(3, stride=2, padding=1),
        )
        for stage in range(3 if self.levels == "C4" else 4):
            layers[f"layer{stage + 1}"] = self.stage(stage, norm)
        if self.levels in ("C4", "DC5"):
            return nn.Sequential(OrderedDict(body=nn.Sequential(layers)))
        start = int(self.levels == "P3-P7")
        return BackboneWithFPN(
            nn.Sequential(layers),
            return_layers={f"layer{stage + 1}": str(stage - start) for stage in range(start, 4)},
            in_channels_list=self.outputs[start:],
            out_channels=self.channels,
            extra_blocks=_strided_levels(self.channels) if start else None,
            norm_layer=pyramid_norm,
        )

    def stage(self, stage: int, norm: Norm) -> nn.Module:
        """`stage` counts from 0."""
        norm, outputs = partial(norm, eps=self.norm_eps), self.outputs[stage]
        dilation = 2 if (stage, self.levels) == (3, "DC5") else 1
        first = self._block([self.stem, *self.outputs][stage], outputs, 2 // dilation if stage else 1, dilation, norm)
        rest = (self._block(outputs, outputs, 1, dilation, norm) for _ in range(self.blocks[stage] - 1))
        return nn.Sequential(first, *rest)

    def _block(self, inputs: int, outputs: int, stride: int, dilation: int, norm: Norm) -> nn.Module:
        shortcut = None
        if stride > 1 or inputs != outputs:
            shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride=stride, bias=False), norm(outputs))
        if not self.bottleneck:
            return BasicBlock(inputs, outputs, stride, shortcut, dilation=dilation, norm_layer=norm)
        block = Bottleneck(inputs, outputs // 4, stride, shortcut, self.groups, self.group_width, dilation, norm)
        if self.stride_first:
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
        return block


def _strided_levels(channels: int) -> LastLevelP6P7:
    """With as many inputs as outputs, torchvision reads the pyramid's P5 and not the trunk's last stage."""
    return LastLevelP6P7(channels, channels)


def pyramid_of(normalize: Normalize, backbone: nn.Module, images: Tensor, image_sizes: Tensor) -> dict[str, Tensor]:
    """The backbone's feature maps, marked as stages."""
    maps = named_maps(backbone(*Stage(name="input")(normalize(images, image_sizes))))
    return {name: Stage(name=f"features/{name}")(value)[0] for name, value in maps.items()}


def named_maps(features: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
    """A backbone may give a single map."""
    return {"0": features} if isinstance(features, Tensor) else features
