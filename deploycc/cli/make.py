"""Commands that make or change a bundle."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from deploycc import builtin
from deploycc.cli import options
from deploycc.errors import DeployccError, InputError, printable

if TYPE_CHECKING:
    from deploycc.bundle.manifest import EnginePrecision


@click.command(short_help="Export a model to a bundle with a portable ONNX model.")
@options.export
def export(model: str, output: Path, **settings: Any) -> None:
    """Export MODEL to a bundle with a portable ONNX model.

    MODEL is a checkpoint, a torchvision or built-in model name, an .onnx file, or a file.py:function or
    package.module:function that returns the model. With --input, that may be any module.
    """
    from deploycc.bundle.transaction import check_destination

    check_destination(output)  # Before the seconds that importing PyTorch takes.
    from deploycc.exporter.bundle import export

    export(model, output, **settings)
    click.echo(f"Wrote {output}. Next: deploycc build-engine {shlex.quote(str(output))}")


@click.command("build-engine")
@options.bundle
@options.build
@click.option("--embed-plugins", is_flag=True, help="Build a separate engine that holds the C++ plugin library.")
@options.plugin_dir
def build_engine(bundle: Path, no_plugins: bool, **settings: Any) -> None:
    """Build a TensorRT engine in BUNDLE."""
    from deploycc.engine.build import build_engine

    _announce(build_engine(bundle, plugins=not no_plugins, **settings))


def _announce(engine: Path) -> None:
    from deploycc.bundle.store import open_bundle
    from deploycc.cli.info import describe_engine

    record = open_bundle(engine.parent).manifest.engines[engine.stem]
    click.echo(f"Built {engine} ({engine.stat().st_size / 2**20:.1f} MiB): {describe_engine(record)}.")
    if record.embeds_plugins:
        click.echo(
            "It holds executable code, so a program loads it only if it allows host code, as trtexec does with "
            "--versionCompatible. deploycc's own runtimes never load it: for them, build without --embed-plugins."
        )
    if (record.precision, record.library) == ("int8", "tensorrt_rtx"):
        click.echo(
            "This proves that the INT8 graph and its plugins are accepted. It does not prove that the engine computes "
            "in INT8 or gains speed: TensorRT-RTX documents INT8 for weights only. Check it with `verify` and `bench` "
            "on the GPU, or build with full TensorRT."
        )


@click.command("compile", short_help="Export a model, build its engine and verify it.")
@options.export
@options.build
@options.samples("Photos to verify and calibrate on; by default, built-in pictures or seeded inputs.")
@click.option("--calibrate", is_flag=True, help="Check FP16 for overflow on --images. INT8 always calibrates.")
@options.calibrate
def compile_(**arguments: Any) -> None:
    """Export MODEL, calibrate it if asked, build its engine and verify it. The bundle appears only if no step fails.

    MODEL is as for `deploycc export`.
    """
    _compile(**arguments)


def _compile(
    model: str,
    output: Path,
    images: Path | None = None,
    precision: EnginePrecision = "fp16",
    sm: tuple[int, ...] = (),
    no_plugins: bool = False,
    calibrate: bool = False,
    **settings: Any,
) -> Any:
    """Returns the source model."""
    from deploycc.bundle.transaction import transaction
    from deploycc.data.images import find_images
    from deploycc.tensors.samples import NO_NORMALIZATION, find_samples, is_photo
    from deploycc.tensors.source import is_onnx

    tuning: dict[str, Any] = {
        name: settings.pop(name) for name in ("method", "annotations", "max_drop", "guard") if name in settings
    }
    calibrate |= precision == "int8" or any(
        tuning.get(name) is not None for name in ("method", "annotations", "max_drop")
    )
    if calibrate and images is None:
        raise InputError("Calibration needs photos or samples like those that the model will see. Give --images.")
    raw = bool(settings.get("inputs")) or is_onnx(model)
    files = (images and find_samples(images)) if raw else find_images(images or builtin.IMAGES)
    if raw and files and not settings.get("normalize") and any(map(is_photo, files.values())):
        raise InputError(NO_NORMALIZATION)
    with transaction(output) as folder:
        from deploycc.bundle.store import open_bundle
        from deploycc.calibrator import job
        from deploycc.cuda import find_gpu
        from deploycc.engine.build import build_engine
        from deploycc.evaluate.verify import verify_predictor
        from deploycc.exporter.bundle import write_any_bundle
        from deploycc.tensors.loading import load
        from deploycc.tensors.verify import verify_runner

        source: Any = write_any_bundle(folder, model, **settings)
        # The exact FP32 check proves the export. The second proves the engine, or with no GPU its precision.
        gpu, last = find_gpu(), "int8-tensorrt" if precision == "int8" else precision
        checks: list[Any] = [("onnxruntime", "fp32"), *([(None, last)] if gpu or last != "fp32" else [])]
        if raw:
            source, seeded = source
            if seeded:
                click.echo(printable(seeded))
            else:  # An op has no ONNX form, so only the engine can run.
                click.echo("Nothing is verified on the CPU, since ONNX Runtime cannot run this model.")
            checks = checks[not (seeded and files) :] if seeded or gpu else []
        if calibrate and images:
            tuning["skip_unusable"] = False  # Any failure here leaves no bundle, so it had better come early.
            tuned = job.calibrate(folder, images, precision="int8" if precision == "int8" else "fp16", **tuning)
            click.echo(printable(tuned))
        engine = build_engine(folder, precision=precision, sm=sm, plugins=not no_plugins)
        check: Any = verify_runner if raw else verify_predictor
        engine_ran, saved = False, open_bundle(folder).manifest.origin.saved_as
        for choice in checks:
            loaded = load(folder, *choice)
            report, engine_ran = check(loaded, source, files), loaded.backend == "tensorrt"
            click.echo(printable(report))
            if report.verdict == "mismatch" or (images and not report.matches):
                cures = {"fp32": "Use `export` to keep it anyway.", "fp16": "Try --calibrate, or --precision fp32."}
                cure = cures.get(loaded.precision, "Try a lower --max-drop, or --precision fp16.")
                if raw and loaded.precision != "fp32":
                    cure += " If an output is sorted or picked by score, use `export` and `build-engine` instead."
                raise DeployccError(f"Verification failed, so {output} was not written. {cure}")
    _announce(output / engine.name)
    if not engine_ran:
        unsaved = "" if saved else f" --source {shlex.quote(model)}"
        click.echo(
            "Needs a GPU, so not done here: running, verifying and timing the engine itself. On the GPU machine, "
            f"run: deploycc verify {shlex.quote(str(output))} --backend tensorrt --images DIR{unsaved}"
        )
    return source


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
    from deploycc.runtime.predictor import load

    bundle = output / model
    source = _compile(model, bundle)
    predict_files(load(bundle), find_images(builtin.IMAGES), output / "detections.json", output / "overlays")
    show(bench(Bundle.open(bundle), source, builtin.IMAGES, baselines=(), seconds=2, quick=True))
