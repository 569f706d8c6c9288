"""The layers that the heads of SOLO, FCOS and PolarMask are made of."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from deploycc.record import Record


class Towers(Record):
    """A tower is `depth` layers of convolution, GroupNorm and ReLU. Every pyramid level uses the same weights."""

    width: int = 256
    depth: int = 4
    groups: int = 32
    bias: bool = False

    def layer(self, inputs: int, outputs: int, kernel: int = 3) -> nn.Sequential:
        conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=self.bias)
        return nn.Sequential(OrderedDict(conv=conv, gn=nn.GroupNorm(self.groups, outputs), relu=nn.ReLU(inplace=True)))

    def tower(self, inputs: int) -> nn.Sequential:
        return nn.Sequential(*(self.layer(self.width if at else inputs, self.width) for at in range(self.depth)))

    def output(self, channels: int) -> nn.Conv2d:
        return nn.Conv2d(self.width, channels, 3, padding=1)


def with_coordinates(features: Tensor, axes: Sequence[int] = (3, 2)) -> Tensor:
    """Append a channel for each axis, by default x and then y, that runs from -1 to 1 over the padded map."""
    planes = []
    for axis in axes:
        steps = torch.arange(features.shape[axis], device=features.device).float()
        ramp = (steps / steps[-1:].clamp(min=1) * 2 - 1).to(features.dtype)
        planes.append((ramp if axis == 3 else ramp[:, None]).expand(features.shape[0], 1, *features.shape[2:]))
    return torch.cat([features, *planes], 1)


def resized(features: Tensor, height: int, width: int) -> Tensor:
    """Bilinear, with half-pixel centres and no antialiasing."""
    return nn.functional.interpolate(features, (height, width), mode="bilinear")


def by_location(maps: Tensor) -> Tensor:
    """[B, C, h, w] -> [B, h w, C]."""
    return maps.flatten(2).transpose(1, 2)
