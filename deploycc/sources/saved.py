"""Keep the source model in its bundle, so that `verify` and `bench` need neither checkpoint nor code.

A torchvision module is pickled, and is read back through an allow-list of PyTorch's and torchvision's layer classes.
One of our own architectures is kept as its settings and weights.
A model with classes of the user's own is not kept, because opening a bundle must run no code that it names.
"""

import importlib
import pickle
from pathlib import Path

import torch
from torch import nn

from deploycc.bundle.store import AnyBundle, Bundle
from deploycc.errors import InputError, UnavailableError, first_line
from deploycc.sources.base import Source
from deploycc.sources.families import FAMILIES
from deploycc.sources.native import NativeSource
from deploycc.sources.resolve import Model, resolve, wrap

FILE = "source.pt"
_LAYER_PACKAGES = ("torch.nn.modules.", "torchvision.models.", "torchvision.ops.")
_PLAIN_CLASSES = (
    "torchvision.models.detection._utils.BalancedPositiveNegativeSampler",
    "torchvision.models.detection._utils.BoxCoder",
    "torchvision.models.detection._utils.BoxLinearCoder",
    "torchvision.models.detection._utils.Matcher",
    "torchvision.ops.poolers.LevelMapper",
)
_FUNCTIONS = ("torchvision.ops.boxes.box_iou",)


def _allowed(name: str) -> object | None:
    if not name.startswith(_LAYER_PACKAGES):
        return None
    home, _, attribute = name.rpartition(".")
    found = getattr(importlib.import_module(home), attribute, None)
    is_layer = isinstance(found, type) and issubclass(found, nn.Module) and found.__module__ == home
    return found if is_layer or name in _PLAIN_CLASSES or name in _FUNCTIONS else None


def _load(path: Path) -> nn.Module:
    named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([found for found in map(_allowed, named) if found]):  # type: ignore[misc]
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if isinstance(saved, nn.Module):
        return saved
    native = {family.architecture.__name__: family for family in FAMILIES if issubclass(family, NativeSource)}
    return native[saved["architecture"]].restore(saved)


def save_source(source: Source, folder: Path) -> str | None:
    return save_module(source.saved() if isinstance(source, NativeSource) else source.module, folder)


def save_module(module: object, folder: Path) -> str | None:
    """The file's name, or None if the model cannot be read back without the user's code."""
    try:
        torch.save(module, folder / FILE)
        _load(folder / FILE)
    except (pickle.PickleError, AttributeError, TypeError, RuntimeError):
        (folder / FILE).unlink(missing_ok=True)
        return None
    return FILE


def source_of(bundle: Bundle, model: Model | Source | None = None, weights: Path | None = None) -> Source:
    """The model that a bundle was made from: the given one under the bundle's settings, or the saved one."""
    manifest = bundle.manifest
    if isinstance(model, Source):
        return model
    if model is not None:
        source = resolve(model, weights).source
        source.override(
            **manifest.preprocess.model_dump(include={"min_size", "max_size"}),
            **manifest.postprocess.model_dump(include={"score_threshold", "max_detections"}),
        )
        return source
    return wrap(saved_module(bundle))


def saved_module(bundle: AnyBundle) -> nn.Module:
    manifest = bundle.manifest
    if manifest.origin.saved_as is None:
        raise UnavailableError(
            f"The source model ({manifest.origin.model}) has classes of your own, and a bundle holds no code. "
            "Name it with `--source file.py:function`, or in Python with `source=model`."
        )
    path = bundle.file(manifest.origin.saved_as)
    try:
        return _load(path)
    except (pickle.PickleError, ImportError, KeyError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read with this torchvision ({first_line(error)}). Name the model with --source."
        ) from None
