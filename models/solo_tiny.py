"""The recipe for `solo-tiny`: `python -m models.solo_tiny` trains it and scores the result."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from deploycc.builtin.solo_tiny import build
from deploycc.models.solo import SoloHead
from models import recipe, solo_losses, transfer

STEPS = 2200


def _waves(grids: Sequence[int], width: int) -> Tensor:
    """[cells, width]: sines and cosines of each cell's x and y, at `width` / 4 frequencies.

    A cell has its own kernel and seldom an object. Kernels that start as smooth functions of position let the tower
    learn one code for "the centre of the object here" from all cells at once.
    """
    centres = torch.cat([torch.cartesian_prod(*[(torch.arange(grid) + 0.5) / grid] * 2) for grid in grids])
    angles = (centres[:, :, None] * torch.arange(1, width // 4 + 1) * math.pi).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], 1)


def learn(steps: int, weights: Path) -> None:
    model = build()
    head = model.head
    assert isinstance(head, SoloHead)
    transfer.inherit(model)
    head.kernels.detach().copy_(0.5 * _waves(head.grids, head.kernels.shape[2]))
    head.biases.detach().fill_(-4)
    transfer.fine_tune(model, solo_losses.losses, steps, weights)


evaluate = partial(recipe.average_precisions, build)
main = recipe.command("solo-tiny", STEPS, learn, evaluate)

if __name__ == "__main__":
    main()
