"""Move a framework's weights into one of our own modules."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn

from deploycc.checkpoints.read import Checkpoint, State, load_state
from deploycc.errors import InputError, first_line


def renamed(checkpoint: Checkpoint, rules: Mapping[str, str]) -> State:
    """The weights under our names. `rules` are patterns and their replacements, applied in turn."""
    if deformable := next((name for name in checkpoint.state if re.search(r"conv\d?_offset", name)), None):
        raise InputError(
            f"{checkpoint.path} uses deformable convolution ({deformable}), which is not supported. "
            "Use the model's variant without DCN."
        )

    def rename(name: str) -> str:
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): value for name, value in checkpoint.state.items()}


@contextmanager
def reading(checkpoint: Checkpoint, title: str) -> Iterator[None]:
    """Report a missing weight, or a config value of the wrong kind, as the user's input."""
    try:
        yield
    except KeyError as error:
        raise InputError(
            f"{checkpoint.path} is not {title} on a ResNet or ResNeXt: it has no weight like {error}. "
            "Other backbones, necks and heads are not supported."
        ) from None
    except (TypeError, ValueError, ArithmeticError, IndexError, NotImplementedError) as error:
        cause = " ".join(str(error).splitlines()[1:3]).split("[type")[0].strip() or first_line(error)
        raise InputError(
            f"The config of {checkpoint.path} has a value that is not supported ({cause}). Correct it."
        ) from None


def load(module: nn.Module, state: State, checkpoint: Checkpoint, *, bgr: bool) -> nn.Module:
    """Our modules take red first, so a trunk that took blue first has its first weights reversed."""
    first = "backbone.body.conv1.weight"
    state = state | {first: state[first].flip(1)} if bgr else state
    cure = "Give the config that it was trained with. Other layers than its framework's own are not supported."
    load_state(module, state, checkpoint.path, cure)
    return module
