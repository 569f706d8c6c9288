"""Find the weights in a checkpoint, and load them into a model."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from deploycc import progress
from deploycc.checkpoints.formats import TRUST_CURE, read_file
from deploycc.errors import InputError

State = dict[str, Tensor]

_CONTAINERS = ("model", "state_dict", "model_state_dict")
_WRAPPERS = ("module.", "model.")  # DataParallel's, and the usual name in a Lightning module.
# torch.compile, FSDP and activation checkpointing may wrap any part of a model.
_INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_TRUNK = "backbone."  # Its name in every architecture that is recognised.
FACTORY_CURE = (
    "If its architecture is your own, pass a function that builds it: "
    "`deploycc export file.py:function --weights CHECKPOINT`."
)


@dataclass(frozen=True)
class Checkpoint:
    """A PyTorch, safetensors or Detectron2 file, read on first use."""

    path: Path

    @cached_property
    def _content(self) -> Any:
        return read_file(self.path)

    @cached_property
    def _saved(self) -> State:
        return _state_in(self._content, self.path)

    @cached_property
    def state(self) -> State:
        """The model's weights under its own names, with half precision widened."""
        *_, state = _unwrapped(self._saved)
        if prefix := _model_among_others(state, self.path):
            *_, state = _unwrapped(self._part(state, prefix))
        halves = (torch.float16, torch.bfloat16)
        return {name: value.float() if value.dtype in halves else value for name, value in state.items()}

    @property
    def meta(self) -> Mapping[str, Any]:
        """What MMDetection saves beside the weights."""
        meta = self._content.get("meta") if isinstance(self._content, Mapping) else None
        return meta if isinstance(meta, Mapping) else {}

    def load_into(self, module: nn.Module) -> None:
        """The module's own names say which part of the checkpoint is meant. They may start as a wrapper's do."""
        wanted, states = module.state_dict().keys(), [self._saved, *_unwrapped(self._saved)]
        state = max(states, key=lambda each: len(wanted & each.keys()))
        if not wanted & state.keys():
            first = next(iter(wanted), "")
            prefixes = [name.removesuffix(first) for name in states[-1] if name.endswith(f".{first}")]
            state = self._part(states[-1], prefixes[0]) if len(prefixes) == 1 else self.state
        load_state(module, state, self.path)

    def _part(self, state: State, prefix: str) -> State:
        if others := sorted({name.partition(".")[0] for name in state if not name.startswith(prefix)}):
            progress.note(
                f"Taking `{prefix[:-1]}` from {self.path.name}, without what is beside it: {', '.join(others)}."
            )
        return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def count_layers(state: State, pattern: str) -> int:
    """How many consecutive numbers, from 0, make `pattern` the name of a weight."""
    return next(i for i in itertools.count() if pattern.format(i) not in state)


def _is_state(content: Any) -> bool:
    return isinstance(content, Mapping) and bool(content) and all(isinstance(v, Tensor) for v in content.values())


def _state_in(content: Any, path: Path) -> State:
    """The state dict: bare, under a usual key, or else the only one under any key."""
    parts = content if isinstance(content, Mapping) else {}
    for _ in _CONTAINERS:  # They may be nested.
        if key := next((k for k in _CONTAINERS if isinstance(parts.get(k), Mapping) and parts[k]), None):
            parts = parts[key]
    found = {"": parts} if _is_state(parts) else {key: part for key, part in parts.items() if _is_state(part)}
    if any(hasattr(each, "_modules") for each in (content, *parts.values())):
        raise InputError(f"{path} holds a whole pickled model, and loading that could run code. {TRUST_CURE}")
    if len(found) == 1:
        return {str(name): value for state in found.values() for name, value in state.items()}
    holds = f"several state dicts ({', '.join(map(str, found))}), and none" if found else "no state dict, bare or"
    raise InputError(
        f"{path} holds {holds} under {', '.join(_CONTAINERS)}. Save one with `torch.save(model.state_dict(), path)`."
    )


def _unwrapped(state: State) -> Iterator[State]:
    """The state dict, with one more wrapper's prefix removed each time."""
    yield (state := {_INNER_WRAPPERS.sub("", name): value for name, value in state.items()})
    while prefix := next((p for p in _WRAPPERS if all(name.startswith(p) for name in state)), None):
        yield (state := {name.removeprefix(prefix): value for name, value in state.items()})


def _model_among_others(state: State, path: Path) -> str:
    """The model's prefix in a training module, which may also hold losses, metrics and an averaged copy."""
    if any(name.startswith(_TRUNK) for name in state):
        return ""
    if any(name.startswith("model.") for name in state):
        return "model."
    prefixes = sorted({name[: name.index(f".{_TRUNK}") + 1] for name in state if f".{_TRUNK}" in name})
    if len(prefixes) > 1:
        raise InputError(
            f"{path} holds several models ({', '.join(prefix[:-1] for prefix in prefixes)}). "
            "Save the `state_dict()` of the one that you mean."
        )
    return "".join(prefixes)


def load_state(module: nn.Module, state: State, path: Path, cure: str = FACTORY_CURE) -> None:
    """Load every weight, or refuse: none is ignored, and none is left at random."""
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        problems = [line.strip() for line in str(error).splitlines()[1:2]]
    else:
        problems = [
            f"{len(keys)} {kind} weights, such as {keys[0]}"
            for kind, keys in (("missing", missing), ("unknown", unexpected))
            if keys
        ]
    if problems:
        raise InputError(f"{path} does not fit the model: {'; '.join(problems)}. {cure}")
