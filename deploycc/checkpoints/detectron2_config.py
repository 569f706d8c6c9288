"""Read a Detectron2 YAML config and those that it inherits from."""

import ast
from contextlib import suppress
from pathlib import Path
from typing import Any

from deploycc.checkpoints.python_config import Config, merged
from deploycc.checkpoints.section import Section
from deploycc.checkpoints.settings import read_settings
from deploycc.errors import InputError

_MAX_BASES = 16
_DUMP_CURE = "Give the config.yaml that training wrote, or what `cfg.dump()` returns."
# Keys that only training reads, wherever they stand.
_TRAINING_PARTS = (
    "_TRAIN",
    "TRAIN_",
    "LOSS",
    "SMOOTH_L1",
    "IOU_THRESHOLDS",
    "IOU_LABELS",
    "BATCH_SIZE",
    "_FRACTION",
    "FREEZE_AT",
)


class D2Section(Section):
    def inert(self, key: str) -> bool:
        return any(part in key for part in _TRAINING_PARTS)


def _decoded(value: Any) -> Any:
    """Detectron2 reads a string such as "(800,)" as the Python literal that it spells."""
    if isinstance(value, dict):
        return {key: _decoded(item) for key, item in value.items()}
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value)
    return value


def read_yaml(path: Path, depth: int = 0) -> Config:
    if path.suffix == ".py":
        raise InputError(
            f"{path} is a Detectron2 LazyConfig, which is a program, and configs are read, never run. "
            "Give the same settings as a YAML config."
        )
    config = _decoded(read_settings(path))
    if (base := config.pop("_BASE_", None)) is None:
        return config
    if depth == _MAX_BASES:
        raise InputError(f"The _BASE_ of {path} leads back to itself. Correct it.")
    if not (base_path := path.parent / Path(str(base)).expanduser()).is_file():
        raise InputError(f"{path} inherits from {base}, which does not exist there. {_DUMP_CURE}")
    return merged(read_yaml(base_path, depth + 1), config)
