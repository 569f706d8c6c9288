"""Calibrate a bundle: measure, choose each layer's precision, check the accuracy, and store the result."""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Literal, TypeVar

import onnx
import onnxruntime

from deploycc import progress
from deploycc.bundle.calibration import CALIBRATION, INT8_CPU_MODEL, REPORT, Calibration, Target, read_calibration
from deploycc.bundle.manifest import MODEL, Precision
from deploycc.bundle.store import Bundle, describe_file, write_manifest
from deploycc.bundle.transaction import transaction
from deploycc.calibrator import METHODS, layers
from deploycc.calibrator.guard import ON_CPU, Ap, Judge, fewest
from deploycc.calibrator.probe import Probe
from deploycc.calibrator.ranges import choose_range
from deploycc.calibrator.recipe import Recipe
from deploycc.calibrator.report import GUARD_REASON, TITLES, Layer, Placement, Report, Row
from deploycc.calibrator.statistics import gather_statistics
from deploycc.errors import DeployccError, InputError
from deploycc.evaluate.annotations import Truth, read_annotations
from deploycc.files import StrPath
from deploycc.precision.layers import dense_layers
from deploycc.runtime.images import find_images, read_frame
from deploycc.surgery.graph import to_graph, to_model
from deploycc.surgery.passes import lower_for_cpu

T = TypeVar("T")

_FALLBACK: dict[Target, Literal["fp16", "fp32"]] = {"tensorrt": "fp16", "onnxruntime": "fp32"}
_MOST_HELD_OUT = 200
_PROBED_IMAGES = 6  # For the measurements that run each layer twice.


def calibrate(
    bundle: StrPath,
    images: StrPath | Iterable[StrPath],
    *,
    method: str | None = None,
    annotations: StrPath | None = None,
    max_drop: float | None = None,
    precision: Literal["int8", "fp16"] = "int8",
    guard: bool = True,
) -> Report:
    """Store ranges in the bundle, so that it builds and runs in INT8, and in FP16 without overflow.

    A fifth of the images is held out. On those, mask AP may fall by `max_drop`: against `annotations`, or else against
    the FP32 model's detections. With `precision="fp16"`, INT8 is left out.
    """
    if method not in (None, *METHODS) or precision not in ("int8", "fp16") or not (max_drop or 0) >= 0:
        raise InputError(
            f"Give a method of {', '.join(METHODS)}, a precision of int8 or fp16, and a drop of 0 or more."
        )
    path = Bundle.open(bundle).folder
    files = find_images(images)
    with transaction(path) as folder:
        opened = Bundle.open(path)  # Again, now that no other command can change it.
        recipe = Recipe.of(opened.manifest.family)
        recipe = recipe.model_copy(update={"method": method or recipe.method})
        if max_drop is None:
            max_drop = recipe.max_drop_annotated if annotations else recipe.max_drop_unannotated
        paths, held_out, truths = _split(opened, files, annotations if guard else None, guard)
        judge = Judge(opened, held_out, truths) if guard else None
        calibration, rows, placed = _choose(opened, paths, judge, recipe, max_drop, precision == "int8")
        report = Report(
            model=opened.manifest.origin.model,
            method=recipe.method,
            images=len(paths),
            held_out=len(held_out),
            annotated=truths is not None,
            max_drop=max_drop,
            rows=rows,
            layers=placed,
        )
        _store(opened, folder, calibration, report)
    return report


def _spread(items: Sequence[T], count: int) -> list[T]:
    """Evenly through the list, since neighbouring files are often alike."""
    count = min(count, len(items))
    return [items[(2 * at + 1) * len(items) // (2 * count)] for at in range(count)]


def _split(
    bundle: Bundle, files: dict[str, Path], annotations: StrPath | None, guard: bool
) -> tuple[list[Path], list[Path], list[Truth] | None]:
    """The images for ranges, those held out, and the latter's annotations."""
    for path in progress.track(files.values(), "Reading the images", len(files)):
        read_frame(path, bundle.manifest)  # A bad file stops the job now, not minutes into it.
    if guard and len(files) < 2:
        raise InputError("The guard needs an image to hold out, and there is only one. Give more, or --no-guard.")
    count, truths = min(-(-len(files) // 5), _MOST_HELD_OUT) * guard, None
    if annotations is not None:
        truths = _spread(
            read_annotations(annotations, files, bundle.manifest.classes, bundle.manifest.first_label, partial=True),
            count,
        )
        if not all(item["segmentation"] for truth in truths for item in truth.objects):
            raise InputError(f"{annotations} has objects with no mask, and the guard measures mask AP. Leave it out.")
    held_out = [truth.path for truth in truths] if truths else _spread([*files.values()], count)
    return [path for path in files.values() if path not in held_out], held_out, truths


def _choose(
    bundle: Bundle, paths: list[Path], judge: Judge | None, recipe: Recipe, max_drop: float, int8: bool
) -> tuple[Calibration, tuple[Row, ...], tuple[Layer, ...]]:
    model = onnx.load(bundle.file(MODEL))

    def new_probe() -> Probe:
        return Probe(model, bundle.manifest)

    def measure(precision: Precision, calibration: Calibration, note: str = "") -> Ap | None:
        return judge.measure(precision, calibration, note) if judge else None

    def drop(ap: Ap | None) -> float:
        return judge.reference.mask - ap.mask if judge and judge.reference and ap else 0.0

    statistics, few = gather_statistics(new_probe(), paths), _spread(paths, _PROBED_IMAGES)
    wide = layers.find_overflows(new_probe, statistics, few, recipe.fp16_headroom)
    ranges = {name: choose_range(values, recipe.method, recipe.percentile) for name, values in statistics.items()}
    calibration = Calibration(ranges=ranges, wide=tuple(wide))
    half = measure("fp16", calibration)
    if drop(half) > max_drop:
        raise DeployccError(
            f"FP16 alone loses {drop(half):.1f} mask AP, more than the {max_drop:g} allowed, so the bundle is "
            "unchanged. Build in FP32, or raise --max-drop."
        )
    rows = [Row(title="FP32", ap=judge and judge.reference), Row(title="FP16", ap=half)]

    dense = dense_layers(new_probe().graph)
    costs = {name: layers.multiply_adds(nodes, statistics) for name, nodes in dense.items()}
    shares = {name: cost / sum(costs.values()) for name, cost in costs.items()}
    placements: dict[str, dict[Target, Placement]] = {name: {} for name in dense}
    for name, nodes in dense.items():
        overflow = layers.overflow_of(nodes, wide)
        for target in ON_CPU if int8 else ():
            reason = layers.why_not_int8(nodes, target, statistics, recipe)
            placements[name][target] = Placement(precision=_FALLBACK[target] if reason else "int8", reason=reason or "")
        if overflow:
            placements[name]["tensorrt"] = Placement(precision="fp32", reason=f"FP16 would overflow: {overflow}")

    candidates = [name for name in dense if any(each.precision == "int8" for each in placements[name].values())]
    sensitivity = layers.measure_sensitivity(new_probe(), candidates, calibration, few) if candidates else {}
    chosen: dict[Target, tuple[str, ...]] = {}
    for target in ON_CPU if int8 else ():
        ranked = sorted(
            (n for n in candidates if placements[n][target].precision == "int8"), key=lambda n: -sensitivity[n]
        )

        @cache
        def without(count: int, target: Target = target, ranked: list[str] = ranked) -> Ap | None:
            trial = calibration.model_copy(update={"int8_layers": {target: tuple(ranked[count:])}})
            return measure(ON_CPU[target], trial, f" less {count} layers" * (count > 0))

        moved = fewest(lambda count: drop(without(count)) <= max_drop, len(ranked) - 1) if ranked else None
        if moved is None:
            found = (
                f"loses {drop(without(0)):.1f} mask AP, and over {max_drop:g} even with one layer"
                if ranked
                else "suits no layer"
            )
            raise DeployccError(
                f"INT8 for {TITLES[target]} {found}, so the bundle is unchanged. Try more images or another "
                "--method, raise --max-drop, or use --precision fp16."
            )
        for name in ranked[:moved]:
            placements[name][target] = Placement(precision=_FALLBACK[target], reason=GUARD_REASON)
        chosen[target] = tuple(ranked[moved:])
        share = sum(shares[name] for name in chosen[target])
        rows.append(Row(title=f"INT8, {TITLES[target]}", ap=without(moved), int8_share=share))

    placed = (
        Layer(
            name=name.removesuffix(".weight"),
            share=shares[name],
            sensitivity=sensitivity.get(name),
            placements=placements[name],
        )
        for name in dense
    )
    return calibration.model_copy(update={"int8_layers": chosen}), tuple(rows), tuple(placed)


def _store(bundle: Bundle, folder: Path, calibration: Calibration, report: Report) -> None:
    """Engines that were built from other choices go, so that none is ever stale."""
    (folder / CALIBRATION).write_text(calibration.model_dump_json())
    (folder / REPORT).write_text(report.html(), encoding="utf-8")
    if calibration.int8_layers:
        graph = to_graph(onnx.load(bundle.file(MODEL)))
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
