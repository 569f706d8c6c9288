"""The `run` command."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from deploycc.cli import options
from deploycc.errors import InputError, printable

if TYPE_CHECKING:
    from deploycc.bundle.manifest import Precision


@click.command(short_help="Run a tensor bundle on an .npz file, an .npy file or a photo.")
@options.bundle
@click.argument("sample", type=click.Path(path_type=Path, exists=True, dir_okay=False))
@click.option("-o", "--output", type=click.Path(path_type=Path, dir_okay=False), help="Write the outputs to this .npz.")
@options.run
@options.source
def run(
    bundle: Path,
    sample: Path,
    output: Path | None,
    backend: str | None,
    precision: Precision | None,
    source: str | None,
    weights: Path | None,
) -> None:
    """Run BUNDLE, which came from a module or an ONNX file, on SAMPLE: an .npz with an array for each input, or for a
    model with one input an .npy or a photo."""
    from deploycc.bundle.store import TensorBundle
    from deploycc.tensors.runner import load_tensors
    from deploycc.tensors.samples import read_sample, write_arrays

    if output and (output.suffix != ".npz" or (output.exists() and output.samefile(sample))):
        raise InputError(f"The outputs need an .npz file of their own, and {output} is not that. Choose another.")
    opened = TensorBundle.open(bundle)
    inputs = read_sample(sample, opened.manifest)
    runner = load_tensors(opened, backend, precision, source=options.torch_source(bundle, backend, source, weights))
    outputs = runner.run(inputs)
    click.echo(f"Ran {runner}.")
    for name, values in outputs.items():
        span = f", from {float(values.min()):.4g} to {float(values.max()):.4g}" if values.size else ""
        click.echo(printable(f"{name} {list(values.shape)} {values.dtype}{span}", keep=""))
    if output:
        write_arrays(output, outputs)
        click.echo(f"Wrote {output}")
