"""The commands that take one step each: `export`, and `build-engine`."""

import shlex
from pathlib import Path
from typing import Any

import click

from deploycc.cli import options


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

    announce(build_engine(bundle, plugins=not no_plugins, **settings))


def announce(engine: Path) -> None:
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
