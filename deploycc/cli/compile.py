"""The commands that do the whole job: `compile`, and `demo`."""

from __future__ import annotations

import shlex
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from deploycc import builtin
from deploycc.cli import options
from deploycc.cli.make import announce
from deploycc.cli.reports import Reports
from deploycc.errors import DeployccError, InputError, printable

if TYPE_CHECKING:
    from deploycc.bundle.manifest import EnginePrecision, Precision

_CURES = {"fp32": "Use `export` to keep it anyway.", "fp16": "Try --calibrate, or --precision fp32."}


@click.command("compile", short_help="Export a model, build its engine and verify it.")
@options.export
@options.build
@options.samples("Photos to verify and calibrate on; by default, built-in pictures or seeded inputs.")
@click.option("--calibrate", is_flag=True, help="Check FP16 for overflow on --images. INT8 always calibrates.")
@options.calibrate
def compile_(calibrate: bool, guard: bool, **arguments: Any) -> None:
    """Export MODEL, calibrate it if asked, build its engine and verify it. The bundle appears only if no step fails.

    MODEL is as for `deploycc export`.
    """
    tuning = {name: arguments.pop(name) for name in ("method", "annotations", "max_drop")}
    int8 = arguments["precision"] == "int8"
    if calibrate or int8 or any(value is not None for value in tuning.values()):
        if arguments["images"] is None:
            raise InputError("Calibration needs photos or samples like those that the model will see. Give --images.")
        arguments["calibration"] = tuning | {"guard": guard, "precision": "int8" if int8 else "fp16"}
    _compile(**arguments)


@click.command()
@click.option("-o", "--output", type=options.PATH, default="deploycc-demo", show_default=True, metavar="DIR")
@click.option("--model", type=click.Choice([*builtin.MODELS]), default="maskrcnn-tiny", show_default=True)
def demo(output: Path, model: str) -> None:
    """Run the whole job on a built-in model and built-in pictures."""
    from deploycc.benchmark.run import bench
    from deploycc.benchmark.table import show
    from deploycc.bundle.store import Bundle
    from deploycc.cli.predict import predict_files
    from deploycc.data.images import find_images
    from deploycc.runtime.predictor import load_detector

    source = _compile(model, output / model)
    bundle = Bundle.open(output / model)
    predict_files(load_detector(bundle), find_images(builtin.IMAGES), output / "detections.json", output / "overlays")
    show(bench(bundle, source, builtin.IMAGES, baselines=(), seconds=2, quick=True))


def _compile(
    model: str,
    output: Path,
    images: Path | None = None,
    precision: EnginePrecision = "fp16",
    sm: tuple[int, ...] = (),
    no_plugins: bool = False,
    calibration: dict[str, Any] | None = None,
    **settings: Any,
) -> Any:
    """Returns the source model."""
    from deploycc.bundle.transaction import transaction

    files = _find_inputs(model, images, settings)  # Before the seconds that importing PyTorch takes.
    with Reports() as reports:
        with transaction(output) as folder:
            from deploycc.calibrator.job import calibrate
            from deploycc.cuda import find_gpu
            from deploycc.engine.build import build_engine
            from deploycc.exporter.bundle import write_any_bundle
            from deploycc.exporter.tensors import Exported

            # The exact FP32 check proves the export. The second proves the engine, or with no GPU its precision.
            source: Any = write_any_bundle(folder, model, **settings)
            exact, final = True, bool(find_gpu()) or precision != "fp32"
            if isinstance(source, Exported):  # Export has made the first check on seeded inputs, if it can be made.
                source, seeded = source
                click.echo(printable(seeded or "Nothing is verified on the CPU, since ONNX Runtime cannot run this."))
                exact, final = bool(seeded and files), final and bool(seeded or find_gpu())
            if calibration and images:
                reports.show(partial(calibrate, folder, images, **calibration))
            engine = build_engine(folder, precision=precision, sm=sm, plugins=not no_plugins)
            check = partial(_check, reports, folder, output, source, files, conclusive=images is not None)
            if exact:
                check("onnxruntime", "fp32")
            engine_ran = final and check(None, "int8-tensorrt" if precision == "int8" else precision) == "tensorrt"
        announce(output / engine.name)
        if not engine_ran:
            _say_what_is_left(model, output)
    return source


def _find_inputs(model: str, images: Path | None, settings: dict[str, Any]) -> dict[str, Any] | None:
    """What to verify on. With none, a model with raw tensors gets seeded inputs."""
    from deploycc.data.images import find_images
    from deploycc.tensors.samples import NO_NORMALIZATION, find_samples, is_photo
    from deploycc.tensors.source import is_onnx

    if not settings.get("inputs") and not is_onnx(model):
        return find_images(images or builtin.IMAGES)
    files = find_samples(images) if images else None
    if files and not settings.get("normalize") and any(map(is_photo, files.values())):
        raise InputError(NO_NORMALIZATION)
    return files


def _check(
    reports: Reports,
    folder: Path,
    output: Path,
    source: Any,
    files: Any,
    backend: str | None,
    precision: Precision,
    *,
    conclusive: bool,
) -> str:
    """Returns the backend that ran. If it must be `conclusive`, finding nothing to compare is a failure too."""
    from deploycc.evaluate.verify import verify_predictor
    from deploycc.tensors.loading import load
    from deploycc.tensors.runner import Runner
    from deploycc.tensors.verify import verify_runner

    loaded = load(folder, backend, precision)
    verify: Any = verify_runner if isinstance(loaded, Runner) else verify_predictor
    report = reports.show(partial(verify, loaded, source, files))
    if report.verdict == "mismatch" or (conclusive and not report.matches):
        cure = _CURES.get(loaded.precision, "Try a lower --max-drop, or --precision fp16.")
        if isinstance(loaded, Runner) and loaded.precision != "fp32":
            cure += " If an output is sorted or picked by score, use `export` and `build-engine` instead."
        raise DeployccError(f"Verification failed, so {output} was not written. {cure}")
    return loaded.backend


def _say_what_is_left(model: str, bundle: Path) -> None:
    from deploycc.bundle.store import open_bundle

    source = [] if open_bundle(bundle).manifest.origin.saved_as else ["--source", model]
    command = shlex.join(["deploycc", "verify", str(bundle), "--backend", "tensorrt", "--images", "DIR", *source])
    click.echo(
        "Needs a GPU, so not done here: running, verifying and timing the engine itself. On the GPU machine, "
        f"run: {printable(command)}"
    )
