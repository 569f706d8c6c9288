"""Where a bundle's time goes, with the slowest operators of each stage: `python -m bench.stages BUNDLE [IMAGES]`."""

from pathlib import Path

import click

import deploycc
from bench.commands import EXISTING
from deploycc.benchmark.profile import profile
from deploycc.benchmark.run import job_for
from deploycc.benchmark.table import figure, print_table, stage_table
from deploycc.bundle.manifest import Precision


@click.command(help=__doc__)
@click.argument("bundle", type=EXISTING)
@click.argument("images", type=EXISTING, required=False)
@click.option("--backend", type=click.Choice(["onnxruntime", "tensorrt"]))
@click.option("--precision", type=click.Choice(["int8", "fp16", "fp32"]))
def main(bundle: Path, images: Path | None, backend: str | None, precision: Precision | None) -> None:
    predictor = deploycc.load(bundle, backend, precision)
    found = profile(predictor, job_for(predictor.bundle, images)[0])
    if found is None:
        raise click.ClickException(f"{predictor} only simulates that precision, so its times mean nothing.")
    print_table(stage_table(str(predictor), found))
    for stage in found.stages:
        if stage.operators:
            click.echo(f"{stage.name}: {', '.join(f'{name} {figure(ms)}' for name, ms in stage.operators.items())}")


if __name__ == "__main__":
    main()
