"""The focal loss (Lin et al., 2017), with which SOLO and PolarMask learn classes."""

import math

import torch
from torch import Tensor, nn
from torchvision.ops import sigmoid_focal_loss

NOTHING = -1  # The label of a place with no object.
_PRIOR = 0.01


def focal_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """logits [..., classes], labels [...] -> the sum, over one more than the number of places with an object."""
    wanted = labels[..., None] == torch.arange(logits.shape[-1])
    return sigmoid_focal_loss(logits, wanted.float(), alpha=0.25, gamma=2, reduction="sum") / (wanted.sum() + 1)


def start_at(layer: nn.Conv2d, bias: float) -> None:
    """Make an output layer give about `bias` everywhere."""
    assert layer.bias is not None
    nn.init.normal_(layer.weight, std=0.01)
    nn.init.constant_(layer.bias, bias)


def start_at_prior(classifier: nn.Conv2d) -> None:
    """Otherwise the many empty places swamp the first steps."""
    start_at(classifier, math.log(_PRIOR / (1 - _PRIOR)))
