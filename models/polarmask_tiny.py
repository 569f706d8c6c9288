"""The recipe for `polarmask-tiny`: `python -m models.polarmask_tiny` trains it and scores the result."""

from functools import partial
from pathlib import Path

import torch

from deploycc.builtin.polarmask_tiny import build
from deploycc.models.fcos import FcosHead
from models import focal, polar_losses, recipe, transfer

STEPS = 2600
_USUAL_DISTANCES = (20, 48, 96, 192, 384)  # Pixels, for each level.


def learn(steps: int, weights: Path) -> None:
    model = build()
    head = model.head
    assert isinstance(head, FcosHead)
    transfer.inherit(model)
    focal.start_at_prior(head.conv_cls)
    focal.start_at(head.conv_centerness, 0)
    # A distance is exp(scale x), and the levels share x, so their scales start them at their usual distances.
    logarithms = torch.tensor(_USUAL_DISTANCES).log()
    for layer, scales in ((head.conv_reg, head.scales), (head.conv_mask, head.mask_scales)):
        focal.start_at(layer, float(logarithms[0]))
        scales.detach().copy_(logarithms / logarithms[0])
    transfer.fine_tune(model, polar_losses.losses, steps, weights)


evaluate = partial(recipe.average_precisions, build)
main = recipe.command("polarmask-tiny", STEPS, learn, evaluate)

if __name__ == "__main__":
    main()
