"""Read a checkpoint's weights. Pickles go through PyTorch's allow-list, so no code in them runs."""

import argparse
import itertools
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from deploycc.checkpoints.numpy_pickle import read_arrays
from deploycc.errors import InputError, first_line

State = dict[str, Tensor]

_CONTAINERS = ("model", "state_dict", "model_state_dict")
_WRAPPERS = ("module.", "_orig_mod.", "model.")  # DataParallel, torch.compile and Lightning.
FACTORY_CURE = (
    "If its architecture is your own, pass a function that builds it: "
    "`deploycc export file.py:function --weights CHECKPOINT`."
)
# What training logs beside the weights are pickled with. Each name is read as a class that does nothing.
_SKIPPED = (
    "builtins.getattr",
    "mmengine.logging.history_buffer.HistoryBuffer",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
)


class _Skipped:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


_ALLOWED: list[Any] = [argparse.Namespace, *((type("Skipped", (_Skipped,), {}), name) for name in _SKIPPED)]


@dataclass(frozen=True)
class Checkpoint:
    """A PyTorch, safetensors or Detectron2 file, read on first use."""

    path: Path

    @cached_property
    def _content(self) -> Any:
        return _read(self.path)

    @cached_property
    def state(self) -> State:
        return _state_in(self._content, self.path)

    @property
    def meta(self) -> Mapping[str, Any]:
        """What MMDetection saves beside the weights."""
        meta = self._content.get("meta")
        return meta if isinstance(meta, Mapping) else {}


def count_layers(state: State, pattern: str) -> int:
    """How many consecutive numbers, from 0, make `pattern` the name of a weight."""
    return next(i for i in itertools.count() if pattern.format(i) not in state)


def _state_in(content: Any, path: Path) -> State:
    """The state dict, bare or from under a usual key, without the prefixes that wrappers add."""
    while isinstance(content, Mapping) and (key := next((k for k in _CONTAINERS if k in content), None)):
        content = content[key]
    if not isinstance(content, Mapping) or not content or not all(isinstance(v, Tensor) for v in content.values()):
        raise InputError(
            f"{path} holds no state dict, bare or under {', '.join(_CONTAINERS)}. "
            "Save one with `torch.save(model.state_dict(), path)`."
        )
    state = {str(name): value for name, value in content.items()}
    while prefix := next((p for p in _WRAPPERS if all(name.startswith(p) for name in state)), None):
        state = {name.removeprefix(prefix): value for name, value in state.items()}
    return state


def _read(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"The checkpoint {path} does not exist. Check the path.")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if path.suffix == ".pkl" and not zipfile.is_zipfile(path):  # `torch.save` writes a zip, under any name.
            return read_arrays(path)
        with torch.serialization.safe_globals(_ALLOWED), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file fails anywhere in the readers, with any type of error.
        unpickling = isinstance(error, pickle.UnpicklingError)
        if unpickling and (name := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"{path} holds a pickled object ({name[1]}), and loading that could run code. If you trust the "
                "file, load it yourself, then pass the model to `deploycc.export` or save its `state_dict()`."
            ) from None
        cause = "" if unpickling else f" ({first_line(error).split('. ')[0]})"
        raise InputError(f"{path} is damaged or is not a checkpoint{cause}. Copy or save it again.") from None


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
