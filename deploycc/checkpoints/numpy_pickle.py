"""Read a plain pickle of NumPy arrays, as Detectron2 publishes its models, through an allow-list."""

import codecs
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

_BUILDERS: dict[str, Any] = {
    "multiarray._reconstruct": lambda *_: np.empty(0),  # Its state, which follows, has the shape and the data.
    "multiarray.scalar": np.float32().__reduce__()[0],
    "numeric._frombuffer": np.empty(0).__reduce_ex__(5)[0],
}
_ALLOWED: dict[str, Any] = {
    "_codecs.encode": codecs.encode,  # How protocol 2 writes bytes.
    "collections.OrderedDict": OrderedDict,
    "numpy.dtype": np.dtype,
    "numpy.ndarray": None,  # Only named, for `_reconstruct`. Called, it would allocate whatever a file asks for.
    **{f"numpy.{core}.{name}": builder for core in ("core", "_core") for name, builder in _BUILDERS.items()},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")  # In PyTorch's words.
        return _ALLOWED[f"{module}.{name}"]


def _as_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_tensors(item) for name, item in value.items()}
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value


def read_arrays(path: Path) -> Any:
    with path.open("rb") as file:
        return _as_tensors(_Unpickler(file, encoding="latin1").load())  # Python 2 wrote arrays as strings.
