"""The normalised layers that MaX-DeepLab is made of. In evaluation mode each exports in a form that folds away."""

from collections import OrderedDict

from torch import Tensor, nn


class Conv(nn.Sequential):
    """A convolution with symmetric padding, and its batch norm."""

    def __init__(
        self, inputs: int, outputs: int, size: int = 1, stride: int = 1, *, groups: int = 1, bias: bool = False
    ) -> None:
        conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=bias)
        super().__init__(OrderedDict(conv=conv, norm=nn.BatchNorm2d(outputs)))


class Projection(nn.Sequential):
    """[rows, inputs] -> [rows, outputs]: a linear layer and its batch norm. With two axes, they fuse to one Gemm."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(OrderedDict(linear=nn.Linear(inputs, outputs, bias=False), norm=nn.BatchNorm1d(outputs)))


class LooseNorm(nn.BatchNorm1d):
    """A batch norm of [n, channels] or [n, channels, m] that follows no weights, and so cannot be folded into any.

    It exports as a product and a sum with constants, which run in FP16 and fuse with their neighbours.
    """

    def __init__(self, channels: int, *, before_softmax: bool = False) -> None:
        """A softmax over the last axis cancels the shift, so `before_softmax` saves adding it."""
        super().__init__(channels)
        self.before_softmax = before_softmax

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return super().forward(x)
        assert self.running_mean is not None and self.running_var is not None
        shape = (-1, 1) if x.ndim == 3 else (-1,)
        scale = self.weight / (self.running_var + self.eps).sqrt()
        scaled = x * scale.view(shape)
        return scaled if self.before_softmax else scaled + (self.bias - self.running_mean * scale).view(shape)


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)
