"""The recipe for `solov2-tiny`: `python -m models.solov2_tiny` trains it and scores the result."""

from functools import partial
from pathlib import Path

from deploycc.builtin.solov2_tiny import build
from deploycc.models.solo import Solov2Head
from models import focal, recipe, solo_losses, transfer

STEPS = 3200


def learn(steps: int, weights: Path) -> None:
    model = build()
    transfer.pretrain(model, max(1, steps * 3 // 4))
    assert isinstance(model.head, Solov2Head)
    focal.start_at_prior(model.head.conv_cls)
    focal.start_at(model.head.conv_kernel, -0.1)  # The mask feature is never negative, so masks start faint.
    transfer.fine_tune(model, solo_losses.losses, steps, weights)


evaluate = partial(recipe.average_precisions, build)
main = recipe.command("solov2-tiny", STEPS, learn, evaluate)

if __name__ == "__main__":
    main()
