"""Find an MMDetection model's config, in the layout of version 1, 2 or 3, and read it strictly."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deploycc import progress
from deploycc.checkpoints.python_config import Config, Unknown, merged, parse_config, read_config
from deploycc.checkpoints.read import Checkpoint
from deploycc.checkpoints.settings import read_settings
from deploycc.errors import InputError

_REQUIRED: Any = object()
_TRAINING_ONLY = ("init_cfg", "pretrained", "train_cfg", "frozen_stages", "norm_eval", "with_cp", "requires_grad")


def _known(value: Any, name: str) -> Any:
    if isinstance(value, Unknown):
        raise InputError(
            f"The config computes {name} with `{value.code}`, and configs are read, never run. Write out its value."
        )
    return [_known(item, name) for item in value] if isinstance(value, list | tuple) else value


class Section:
    """A dictionary of a config. Every key must be read, required to have a value, or ignored by name."""

    def __init__(self, name: str, content: Any) -> None:
        if not isinstance(_known(content, name), dict):
            raise InputError(f"The config's {name} must be a dictionary, not {content!r}. Correct it.")
        self.name, self._content, self._seen = name, content, set(_TRAINING_ONLY)

    def get(self, *spellings: str, default: Any = _REQUIRED) -> Any:
        self._seen.update(spellings)
        key = next((key for key in spellings if key in self._content), None)
        if key is None and default is _REQUIRED:
            raise InputError(f"The config has no {self.name}.{spellings[0]}, which changes the results. Add it.")
        return default if key is None else _known(self._content[key], f"{self.name}.{key}")

    def require(self, key: str, *supported: Any, default: Any = _REQUIRED) -> Any:
        """Unless `default` says otherwise, leaving the key out means the first supported value."""
        value = self.get(key, default=supported[0] if default is _REQUIRED else default)
        if value not in supported:
            choices = " or ".join(map(repr, supported))
            raise InputError(
                f"The config's {self.name}.{key} is {value!r}, which is not supported. It must be {choices}."
            )
        return value

    def agree(self, **from_weights: Any) -> None:
        for key, actual in from_weights.items():
            if (stated := self.get(key, default=actual)) != actual:
                raise InputError(
                    f"The config's {self.name}.{key} is {stated}, but the weights have {actual}. "
                    "Give the config that this checkpoint was trained with."
                )

    def ignore(self, *keys: str) -> None:
        self._seen.update(keys)

    @contextmanager
    def section(self, key: str, default: Any = _REQUIRED) -> Iterator["Section"]:
        with Section(f"{self.name}.{key}", self.get(key, default=default)) as inner:
            yield inner

    def __enter__(self) -> "Section":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        unread = [key for key in self._content if key not in self._seen and not str(key).startswith("loss_")]
        if unread and error is None:
            raise InputError(
                f"The config sets {self.name}.{unread[0]}, which deploycc does not implement. "
                "If it does not affect inference, remove it."
            )


def _innermost(dataset: Any) -> Any:
    """Through lists of datasets and wrappers around them."""
    while isinstance(dataset, list) or (isinstance(dataset, dict) and "dataset" in dataset):
        dataset = next(iter(dataset), None) if isinstance(dataset, list) else dataset["dataset"]
    return dataset


def _essentials(config: Config) -> Config:
    """`model`, with its test_cfg, and `test`: the test dataset, which says how images are prepared."""
    model = _known(config.get("model", {}), "model")
    if config.get("test_cfg") and isinstance(model, dict) and "test_dataloader" not in config:
        # Before version 3 this could stand outside the model. From then on, the name outside is the test loop's.
        outer = _known(config["test_cfg"], "test_cfg")
        model = model if "type" in outer else merged({"test_cfg": outer}, model)
    data = config.get("data")
    test = _innermost(config.get("test_dataloader") or (data.get("test") if isinstance(data, dict) else data))
    if not test and "test_pipeline" in config:
        test = {"pipeline": config["test_pipeline"]}
    return {"model": model, **({"test": test} if test else {})}


def find_config(checkpoint: Checkpoint, path: Path | None, published: Config) -> Config:
    """--config if it has a whole model; or else what it changes in the checkpoint's own, or in the `published` one."""
    given = _essentials(read_config(path) if path and path.suffix == ".py" else read_settings(path))
    if path and not any(given.values()):
        raise InputError(f"The config {path} has no model, test_cfg or test_pipeline. Give an MMDetection config.")
    if isinstance(given["model"], dict) and "type" in given["model"]:
        return given
    text = checkpoint.meta.get("cfg", checkpoint.meta.get("config"))
    if isinstance(text, str) and text.strip():
        return merged(_essentials(parse_config(text, f"inside {checkpoint.path}")), given)
    config = merged(published, given)
    progress.note(
        f"{checkpoint.path.name} holds no config, so these settings of the published model are assumed. "
        f"If you trained with others, give them with --config.\n{json.dumps(config, default=str)}"
    )
    return config


def published_pipeline(scale: list[int], *, keep_ratio: bool = True) -> Config:
    return {"pipeline": [{"type": "Resize", "scale": scale, "keep_ratio": keep_ratio}]}


def class_names(checkpoint: Checkpoint, count: int) -> tuple[str, ...]:
    """Those saved in the checkpoint. A dataset may have kept COCO's for a model with other classes."""
    dataset = checkpoint.meta.get("dataset_meta")
    names = {k.lower(): v for k, v in dataset.items()}.get("classes") if isinstance(dataset, dict) else None
    names = names or checkpoint.meta.get("CLASSES") or ()
    names = [names] if isinstance(names, str) else names
    return tuple(map(str, names)) if isinstance(names, list | tuple) and len(names) == count else ()
