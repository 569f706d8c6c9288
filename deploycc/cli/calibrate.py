"""The `calibrate` command."""

from pathlib import Path
from typing import Any

import click

from deploycc.cli import options
from deploycc.cli.reports import Reports
from deploycc.errors import printable


@click.command(short_help="Measure ranges for INT8 and safe FP16, and what each costs.")
@options.bundle
@options.samples("Photos like those it will see.", required=True)
@options.calibrate
@click.option(
    "--precision", type=click.Choice(["int8", "fp16"]), default="int8", show_default=True, help="fp16 leaves INT8 out."
)
def calibrate(bundle: Path, images: Path, **settings: Any) -> None:
    """Measure ranges for INT8 and safe FP16 on the CPU, check the accuracy, and store them in BUNDLE."""
    from deploycc.bundle.calibration import REPORT
    from deploycc.calibrator.job import calibrate

    with Reports() as reports:
        reports.show(lambda: calibrate(bundle, images, **settings))
        click.echo(printable(f"Wrote {bundle / REPORT}"))
