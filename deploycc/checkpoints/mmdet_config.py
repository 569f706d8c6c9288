"""Find an MMDetection model's config, in the layout of version 1, 2 or 3."""

import json
from pathlib import Path
from typing import Any

from deploycc import progress
from deploycc.checkpoints.python_config import Config, merged, parse_config, read_config
from deploycc.checkpoints.read import Checkpoint
from deploycc.checkpoints.section import Section, known
from deploycc.checkpoints.settings import read_settings
from deploycc.errors import InputError

_TRAINING_ONLY = ("init_cfg", "pretrained", "train_cfg", "frozen_stages", "norm_eval", "with_cp", "requires_grad")


class MmSection(Section):
    def inert(self, key: str) -> bool:
        return key in _TRAINING_ONLY or key.startswith("loss_")


def _innermost(dataset: Any) -> Any:
    """Through lists of datasets and wrappers around them."""
    while isinstance(dataset, list) or (isinstance(dataset, dict) and "dataset" in dataset):
        dataset = next(iter(dataset), None) if isinstance(dataset, list) else dataset["dataset"]
    return dataset


def _essentials(config: Config) -> Config:
    """`model`, with its test_cfg, and `test`: the test dataset, which says how images are prepared."""
    model = known(config.get("model", {}), "model")
    if config.get("test_cfg") and isinstance(model, dict) and "test_dataloader" not in config:
        # Before version 3 this could stand outside the model. From then on, the name outside is the test loop's.
        outer = known(config["test_cfg"], "test_cfg")
        model = model if "type" in outer else merged({"test_cfg": outer}, model)
    data = config.get("data")
    test = _innermost(config.get("test_dataloader") or (data.get("test") if isinstance(data, dict) else data))
    if not test and "test_pipeline" in config:
        test = {"pipeline": config["test_pipeline"]}
    return {"model": model, **({"test": test} if test else {})}


def find_config(checkpoint: Checkpoint, path: Path | None, published: Config | None = None) -> Config:
    """--config if it has a whole model; or else what it changes in the checkpoint's own, or in the `published` one."""
    given = _essentials(read_config(path) if path and path.suffix == ".py" else read_settings(path))
    if path and not any(given.values()):
        raise InputError(f"The config {path} has no model, test_cfg or test_pipeline. Give an MMDetection config.")
    if isinstance(given["model"], dict) and "type" in given["model"]:
        return given
    text = checkpoint.meta.get("cfg", checkpoint.meta.get("config"))
    if isinstance(text, str) and text.strip():
        return merged(_essentials(parse_config(text, f"inside {checkpoint.path}")), given)
    if published is None:
        raise InputError(
            f"{checkpoint.path} holds no config, and weights do not show the backbone's style, the normalisation, "
            "the anchors or the kind of RoI pooling. Give the model's MMDetection config with --config."
        )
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
    usable = isinstance(names, list | tuple) and len(names) == count and all(isinstance(name, str) for name in names)
    return tuple(names) if usable else ()
