"""Load a checkpoint file, whose format is told by its content. Pickles go through allow-lists, so no code runs."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from deploycc.checkpoints.numpy_pickle import read_arrays
from deploycc.errors import InputError, first_line
from deploycc.files import MIB, check_size

MAX_BYTES = 8192 * MIB  # The most that ONNX holds, beside its average and Adam's two moments.
TRUST_CURE = (
    "If you trust the file, load it yourself, then pass the model to `deploycc.export` or save its `state_dict()`."
)
_OLD_TORCH = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_NOT_WEIGHTS = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull`.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|head)": "is a web page, so its download failed. Download it again.",
}


class _Value:
    """Stands in for a value that may be a key, or whose state is no dictionary."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


class _Object:
    """Stands in for any other class or function. PyTorch's reader gives this one type both items and attributes."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


_STAND_INS: dict[str, Any] = {
    "argparse.Namespace": _Object,
    "collections.defaultdict": _Object,
    **{f"builtins.{name}": _Object for name in ("dict", "float", "int", "list")},  # A defaultdict's factories.
    "builtins.getattr": _Object,
    "collections.deque": lambda *_: [],
    "numpy.dtype": _Value,
    "numpy.ndarray": _Value,
    **{f"numpy.{core}.multiarray.{name}": _Value for core in ("core", "_core") for name in ("_reconstruct", "scalar")},
    **{f"{home}.{name}Path": _Value for home in ("pathlib", "pathlib._local") for name in ("Posix", "Windows")},
}


def read_file(path: Path) -> Any:
    """Tensors, containers and plain values. Every other object is an inert stand-in, and its class is not imported."""
    if not path.is_file():
        raise InputError(f"The checkpoint {path} does not exist. Check the path.")
    check_size(path, "checkpoint", path.stat().st_size, MAX_BYTES)
    try:
        return _load(path)
    except InputError:
        raise
    except Exception as error:  # A damaged file fails anywhere in the readers, with any type of error.
        unpickling = isinstance(error, pickle.UnpicklingError)
        if unpickling and (name := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"{path} holds a pickled object ({name[1]}), and loading that could run code. {TRUST_CURE}"
            ) from None
        if unpickling and re.search("Can only|unrecognized function|Unsupported operand (149|140)", str(error)):
            raise InputError(f"{path} is pickled in a way whose loading could run code. {TRUST_CURE}") from None
        cause = "" if unpickling else f" ({first_line(error).split('. ')[0]})"
        raise InputError(f"{path} is damaged or is not a checkpoint{cause}. Copy or save it again.") from None


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(256)
    if start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= path.stat().st_size:  # The header's length.
        return safetensors.torch.load(path.read_bytes())  # Its `load_file` refuses a name that is not UTF-8.
    for pattern, message in _NOT_WEIGHTS.items():
        if re.match(pattern, start):
            raise InputError(f"{path} {message}")
    if start.startswith(b"PK"):
        return _load_torch(path, _classes_in_archive(path))
    return _load_torch(path, []) if _OLD_TORCH in start[:32] else read_arrays(path)


def _classes_in_archive(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        check_size(path, "checkpoint", sum(entry.file_size for entry in archive.infolist()), MAX_BYTES)
        names = {name.partition("/")[2] for name in archive.namelist()}
    if "constants.pkl" in names:
        raise InputError(f"{path} is TorchScript, and loading that could run code. Give the model's `state_dict()`.")
    if "data.pkl" not in names:
        raise InputError(f"{path} is a zip archive, but not one that `torch.save` wrote. Unpack it first.")
    return torch.serialization.get_unsafe_globals_in_checkpoint(path)


def _load_torch(path: Path, classes: list[str]) -> Any:
    stand_ins: list[Any] = [(kind, name) for name, kind in (dict.fromkeys(classes, _Object) | _STAND_INS).items()]
    # Given a path, PyTorch would go by its suffix.
    with path.open("rb") as file, torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
        return torch.load(file, map_location="cpu", weights_only=True)
