"""The recipe for `decoupled-solo-tiny`: `python -m models.decoupled_solo_tiny` trains it and scores the result."""

from functools import partial
from pathlib import Path

from torch import nn

from deploycc.builtin.decoupled_solo_tiny import build
from deploycc.models.solo import DecoupledHead
from models import focal, recipe, solo_losses, transfer

STEPS = 1800


def learn(steps: int, weights: Path) -> None:
    model = build()
    head = model.head
    assert isinstance(head, DecoupledHead)
    transfer.inherit(model)
    for layer in (*head.conv_mask_list_x, *head.conv_mask_list_y):
        assert isinstance(layer, nn.Conv2d)
        focal.start_at(layer, -2)
    transfer.fine_tune(model, solo_losses.losses, steps, weights)


evaluate = partial(recipe.average_precisions, build)
main = recipe.command("decoupled-solo-tiny", STEPS, learn, evaluate)

if __name__ == "__main__":
    main()
