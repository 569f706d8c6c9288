"""Commands for running engines outside Python."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from deploycc.cli import options

if TYPE_CHECKING:
    from deploycc.bundle.manifest import EnginePrecision


@click.command("build-plugins", short_help="Build the C++ plugin libraries.")
@click.option("-o", "--output", type=options.PATH, default="deploycc-cpp", show_default=True, metavar="DIR")
@click.option(
    "--tensorrt-root",
    type=options.PATH,
    multiple=True,
    metavar="DIR",
    help="TensorRT's SDK, or its headers alone.  [default: $TENSORRT_ROOT, or the system's]",
)
@click.option("--runtime", is_flag=True, help="Also build the runtime library, its CMake package and the example.")
def build_plugins(output: Path, tensorrt_root: tuple[Path, ...], runtime: bool) -> None:
    """Build the C++ plugin libraries. This needs CMake, a C++17 compiler, nlohmann/json and TensorRT's headers."""
    from deploycc.engine.plugin_library import build_plugins

    for file in build_plugins(output, tensorrt_root=tensorrt_root, runtime=runtime):
        click.echo(f"Wrote {file}")


@click.command(short_help="Write a model repository for Triton Inference Server.")
@options.bundle
@click.option("--format", type=click.Choice(["triton"]), required=True, expose_value=False)
@click.option("-o", "--output", type=options.PATH, default="model-repository", show_default=True, metavar="DIR")
@click.option("--name", help="The model's name in the repository.  [default: the bundle's]")
@click.option("--precision", type=options.BUILT, help="[default: the fastest engine's]")
@click.option("--no-plugins", is_flag=True, help="Take the engine that was built without plugins.")
@options.plugin_dir
def package(
    bundle: Path,
    output: Path,
    name: str | None,
    precision: EnginePrecision | None,
    no_plugins: bool,
    plugin_dir: Path | None,
) -> None:
    """Add BUNDLE's engine to a Triton Inference Server model repository, with its plugin library and a client."""
    from deploycc.serving.triton import REBUILD, package

    plugins = False if no_plugins else None
    model = package(bundle, output, name=name, precision=precision, plugins=plugins, plugin_dir=plugin_dir)
    engine, rebuild = model.engine, shlex.join(["sh", str(model.folder / REBUILD)])
    click.echo(f"Wrote {model.folder}")
    if engine.library == "tensorrt_rtx":
        click.echo(f"Triton cannot load this engine, which TensorRT-RTX built. On the server, first run: {rebuild}")
    else:
        click.echo(f"Unless the server has TensorRT {engine.version} and {engine.targets}, first run there: {rebuild}")
    click.echo(f"Serve it with: {shlex.join(model.command)}")
