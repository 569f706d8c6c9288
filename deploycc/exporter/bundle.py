"""Write a new bundle."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import onnx
import torch

from deploycc import progress
from deploycc.bundle.manifest import CPU_MODEL, MODEL, Limits, Manifest
from deploycc.bundle.store import describe_file, write_manifest
from deploycc.bundle.transaction import transaction
from deploycc.errors import InputError
from deploycc.exporter.overflow import protect_fp16
from deploycc.exporter.sizes import least_canvas
from deploycc.exporter.tensors import Exported, write_tensor_bundle
from deploycc.exporter.to_onnx import to_onnx
from deploycc.files import StrPath, read_text
from deploycc.models import input_names
from deploycc.sources.base import Source
from deploycc.sources.resolve import Model, checked_settings, resolve
from deploycc.sources.saved import save_source
from deploycc.surgery.passes import cpu_model
from deploycc.tensors.options import Inputs, Normalize
from deploycc.tensors.source import is_onnx

DEFAULT_MAX_BATCH = 4


def export(
    model: Model,
    path: StrPath,
    *,
    weights: StrPath | None = None,
    config: StrPath | None = None,
    min_size: int | None = None,
    max_size: int | None = None,
    max_batch: int | None = None,
    score_threshold: float | None = None,
    max_detections: int | None = None,
    labels: StrPath | Sequence[str] | None = None,
    inputs: Inputs | None = None,
    normalize: Normalize | None = None,
    bgr: bool = False,
) -> Path:
    """Export `model` to a bundle at `path`, replacing the bundle that is there, if any.

    `model` is a live module, which is left unchanged, a checkpoint, a model name, or `file.py:function`.
    A setting that is not given is the model's own. `labels` are class names, or a file with one a line.

    With `inputs`, which gives each input's shape or an example by name, any module becomes a tensor bundle. So does an
    .onnx file. `normalize` and `bgr` say how a photo becomes its input.
    """
    with transaction(Path(path)) as folder:
        write_any_bundle(
            folder,
            model,
            inputs=inputs,
            normalize=normalize,
            bgr=bgr,
            weights=weights,
            config=config,
            labels=labels,
            max_batch=max_batch,
            min_size=min_size,
            max_size=max_size,
            score_threshold=score_threshold,
            max_detections=max_detections,
        )
    return Path(path)


def write_any_bundle(
    folder: Path,
    model: Model,
    *,
    inputs: Inputs | None = None,
    normalize: Normalize | None = None,
    bgr: bool = False,
    weights: StrPath | None = None,
    **detection: Any,
) -> Source | Exported:
    """Fill an empty folder with the kind of bundle that the model and the settings call for."""
    if not inputs and not is_onnx(model):
        if normalize is not None or bgr:
            raise InputError("--normalize and --bgr go with --input. A detection model brings its own preprocessing.")
        return write_bundle(folder, model, weights=weights, **detection)
    if given := [f"--{name.replace('_', '-')}" for name, value in detection.items() if value is not None]:
        raise InputError(f"Leave out {', '.join(given)}: a model with raw tensors takes its sizes from --input alone.")
    return write_tensor_bundle(folder, model, inputs, weights=weights, normalize=normalize, bgr=bgr)


def write_bundle(
    folder: Path,
    model: Model,
    *,
    weights: StrPath | None = None,
    config: StrPath | None = None,
    labels: StrPath | Sequence[str] | None = None,
    max_batch: int | None = None,
    **overrides: float | None,
) -> Source:
    """Fill an empty folder. Returns the source model, with the overrides applied."""
    with progress.step("Loading the model"), checked_settings():
        source, origin, classes = resolve(model, weights, config)
        source.override(**overrides)
        classes = classes if labels is None else _class_names(labels, classes, source.first_label)
        preprocess, postprocess, module = source.preprocess(), source.postprocess(), source.deployable()
        largest = preprocess.largest_canvas()
        batch = DEFAULT_MAX_BATCH if max_batch is None else max_batch
        limits = Limits(max_batch=batch, min_canvas=largest, max_canvas=largest)
    with progress.step("Exporting to ONNX"):
        graph = to_onnx(module, preprocess)
        onnx.save(graph, folder / MODEL)
        onnx.checker.check_model(folder / MODEL)
    with progress.step("Checking the graph at other sizes"):
        limits = limits.model_copy(update={"min_canvas": least_canvas(graph, module, preprocess)})
    saved = save_source(source, folder)
    if fast := cpu_model(graph):
        onnx.save(fast, folder / CPU_MODEL)

    tools = f"torch {torch.__version__}"
    manifest = Manifest(
        family=source.family,
        origin=origin.model_copy(update={"saved_as": saved}),
        preprocess=preprocess,
        postprocess=postprocess,
        inputs=input_names(module),
        classes=classes,
        first_label=source.first_label,
        limits=limits,
        files={file.name: describe_file(file, origin.model, tools) for file in sorted(folder.iterdir())},
        engines={},
    )
    write_manifest(folder, manifest)
    protect_fp16(folder, module, manifest)
    return source


def _class_names(labels: StrPath | Sequence[str], default: Sequence[str], first_label: int) -> tuple[str, ...]:
    lines = read_text(labels, "label list").splitlines() if isinstance(labels, str | PathLike) else labels
    names = tuple(line.strip() for line in lines if line.strip())
    if len(names) not in (len(default) - first_label, len(default)):
        background = f", with or without the {default[0]} first" * first_label
        raise InputError(
            f"There are {len(names)} labels, but the model has {len(default) - first_label} classes. "
            f"Give one name a line in label order{background}."
        )
    return (default[0], *names)[-len(default) :]
