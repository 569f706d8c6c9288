"""The first step of every deployable module."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Normalize(nn.Module):
    """RGB in 0..255 -> what the trunk expects. Padding becomes 0 after normalising, whatever it held."""

    mean: Tensor
    scale: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """`mean` and `std` are for pixels in 0..255."""
        super().__init__()
        for name, values in (("mean", mean), ("scale", [1 / value for value in std])):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1), persistent=False)

    def forward(self, images: Tensor, image_sizes: Tensor) -> Tensor:
        rows, columns = (
            (torch.arange(images.shape[2 + axis], device=images.device) < image_sizes[:, axis, None]).float()
            for axis in (0, 1)
        )
        return (images - self.mean) * (self.scale * columns[:, None, None, :]) * rows[:, None, :, None]
