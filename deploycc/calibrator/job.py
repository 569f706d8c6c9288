"""Calibrate a bundle: measure, choose each layer's precision, check the accuracy, and store the result."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import onnx
import onnxruntime

from deploycc import progress
from deploycc.bundle.calibration import CALIBRATION, INT8_CPU_MODEL, REPORT, Calibration, read_calibration
from deploycc.bundle.manifest import MODEL
from deploycc.bundle.store import AnyBundle, Bundle, TensorBundle, describe_file, open_bundle, write_manifest
from deploycc.bundle.transaction import transaction
from deploycc.calibrator import METHODS
from deploycc.calibrator.chooser import Chooser
from deploycc.calibrator.guard import Judge, metrics_of
from deploycc.calibrator.page import page
from deploycc.calibrator.recipe import Recipe
from deploycc.calibrator.report import Report
from deploycc.calibrator.tensor_guard import TensorJudge
from deploycc.data.images import find_images, read_frame
from deploycc.errors import InputError
from deploycc.evaluate.accuracy import Truths, read_truths
from deploycc.files import StrPath
from deploycc.skips import Skips
from deploycc.surgery.graph import to_graph, to_model
from deploycc.surgery.passes import lower_for_cpu
from deploycc.tensors.samples import Sample, Samples, find_samples, read_sample

T = TypeVar("T")

_MOST_HELD_OUT = 200
_PROBED_IMAGES = 6  # For the measurements that run each layer twice.


def calibrate(
    bundle: StrPath,
    images: Samples,
    *,
    method: str | None = None,
    annotations: StrPath | None = None,
    max_drop: float | None = None,
    precision: Literal["int8", "fp16"] = "int8",
    guard: bool = True,
) -> Report:
    """Store ranges in the bundle, so that it builds and runs in INT8, and in FP16 without overflow.

    A fifth of the images is held out. On those, mask AP (or PQ, or box AP for a model with no masks) may fall by
    `max_drop`: against `annotations`, or else against the FP32 model's detections.
    A tensor bundle takes any samples, and the error of its outputs may reach `max_drop` percent.
    With `precision="fp16"`, INT8 is left out.

    Files that cannot be used are skipped, and `SkippedImagesError` names them once the result is stored.
    """
    if method not in (None, *METHODS) or precision not in ("int8", "fp16") or not (max_drop or 0) >= 0:
        raise InputError(
            f"Give a method of {', '.join(METHODS)}, a precision of int8 or fp16, and a drop of 0 or more."
        )
    opened = open_bundle(bundle)
    path, files = opened.folder, find_samples(images) if isinstance(opened, TensorBundle) else find_images(images)
    if annotations is not None and isinstance(opened, TensorBundle):
        raise InputError("Annotations cannot judge raw tensors, which are held to the FP32 model's. Leave them out.")
    with transaction(path) as folder:
        opened = open_bundle(path)  # Again, now that no other command can change it.
        recipe = Recipe.of(opened.manifest.family)
        recipe = recipe.model_copy(update={"method": method or recipe.method})
        if max_drop is None:
            max_drop = recipe.max_drop_annotated if annotations else recipe.max_drop_unannotated
        readable = (skips := Skips(len(files))).readable(files, partial(_read, opened))
        usable = {name: files[name] for name, _ in progress.track(readable, "Reading the samples", len(files))}
        if len(usable) <= guard:  # The guard holds one out.
            skips.refuse()
        paths, held_out, truths = _split(opened, usable, annotations if guard else None, guard)
        judge: Judge | TensorJudge | None = None
        if guard:
            judge = Judge(opened, held_out, truths) if isinstance(opened, Bundle) else TensorJudge(opened, held_out)
        model = onnx.load(opened.file(MODEL))
        chooser = Chooser(model, opened.manifest, recipe, judge, max_drop)
        calibration, rows, placed = chooser.choose(paths, _spread(paths, _PROBED_IMAGES), int8=precision == "int8")
        report = Report(
            model=opened.manifest.origin.model,
            method=recipe.method,
            images=len(paths),
            held_out=len(held_out),
            annotated=truths is not None,
            metrics=metrics_of(opened.manifest),
            max_drop=max_drop,
            rows=rows,
            layers=placed,
        )
        _store(opened, folder, model, calibration, report)
    return skips.finish(report)


def _spread(items: Sequence[T], count: int) -> list[T]:
    """Evenly through the list, since neighbouring files are often alike."""
    count = min(count, len(items))
    return [items[(2 * at + 1) * len(items) // (2 * count)] for at in range(count)]


def _read(bundle: AnyBundle, sample: Sample) -> object:
    return read_frame(sample, bundle.manifest) if isinstance(bundle, Bundle) else read_sample(sample, bundle.manifest)


def _split(
    bundle: AnyBundle, files: Mapping[str, Sample], annotations: StrPath | None, guard: bool
) -> tuple[list[Sample], list[Sample], Truths | None]:
    """The samples for ranges, those held out, and the latter's annotations."""
    if guard and len(files) < 2:
        kind = "an image" if isinstance(bundle, Bundle) else "a sample"
        raise InputError(f"The guard needs {kind} to hold out, and there is only one. Give more, or --no-guard.")
    count, truths = min(-(-len(files) // 5), _MOST_HELD_OUT) * guard, None
    held_out = _spread([*files], count)
    if annotations is not None and isinstance(bundle, Bundle):
        truths = _spread(cast(Any, read_truths(annotations, dict(files), bundle.manifest, partial=True)), count)
        if "mask" in metrics_of(bundle.manifest) and not all(o["segmentation"] for t in truths for o in t.objects):
            raise InputError(f"{annotations} has objects with no mask, and the guard measures mask AP. Leave it out.")
        names = {path: name for name, path in files.items()}
        held_out = [names[truth.path] for truth in truths] or held_out
    return [files[name] for name in files if name not in held_out], [files[name] for name in held_out], truths


def _store(bundle: AnyBundle, folder: Path, model: onnx.ModelProto, calibration: Calibration, report: Report) -> None:
    """Engines that were built from other choices go, so that none is ever stale."""
    (folder / CALIBRATION).write_text(calibration.model_dump_json())
    (folder / REPORT).write_text(page(report), encoding="utf-8")
    if calibration.int8_layers:
        graph = to_graph(model)
        lower_for_cpu(graph, "int8", calibration)
        onnx.save(to_model(graph), folder / INT8_CPU_MODEL)

    manifest = bundle.manifest
    stale = {"int8"} if set(read_calibration(bundle, "fp16").wide) == set(calibration.wide) else {"int8", "fp16"}
    engines = {name: engine for name, engine in manifest.engines.items() if engine.precision not in stale}
    gone = {INT8_CPU_MODEL}
    for name in manifest.engines.keys() - engines.keys():
        gone |= {getattr(manifest.engines[name], kind) for kind in ("engine", "onnx", "kernels")}
        progress.note(f"Removing the {name} engine, which this calibration outdates. Build it again.")
    files = {name: entry for name, entry in manifest.files.items() if name not in gone}
    origin, tools = f"{MODEL} and {report.images} images", f"onnxruntime {onnxruntime.__version__}"
    files |= {file.name: describe_file(file, origin, tools) for file in sorted(folder.iterdir())}
    write_manifest(folder, manifest.model_copy(update={"files": files, "engines": engines}))
