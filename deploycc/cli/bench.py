"""The `bench` command."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from deploycc import builtin
from deploycc.cli import options

if TYPE_CHECKING:
    from deploycc.bundle.manifest import Precision
    from deploycc.evaluate.bench import Report


@click.command(short_help="Time eager PyTorch beside each backend that can run.")
@options.bundle
@click.option("--images", type=options.PATH, metavar="DIR", help="The first 8 are used.  [default: built-in pictures]")
@click.option(
    "--seconds", type=click.FloatRange(min=0), default=5, show_default=True, help="The least time to measure."
)
@options.json_file
@options.run
@options.source
def bench(
    bundle: Path,
    images: Path | None,
    seconds: float,
    json_file: Path | None,
    backend: str | None,
    precision: Precision | None,
    source: str | None,
    weights: Path | None,
) -> None:
    """Time eager PyTorch beside each backend that can run, from decoded pixels to full-size masks."""
    from deploycc.bundle.store import Bundle

    opened = Bundle.open(bundle)
    from deploycc.evaluate.bench import bench
    from deploycc.sources.saved import source_of

    model = source_of(opened, source, weights)
    report = bench(opened, model, images or builtin.IMAGES, backend=backend, precision=precision, seconds=seconds)
    show_timings(report)
    options.save_report(report, json_file)


def show_timings(report: Report) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    numbers = (Column(title, justify="right") for title in ("p50 ms", "p99 ms", "speed-up"))
    table = Table("backend", "precision", "device", *numbers, box=box.SIMPLE_HEAD, show_edge=False)
    for row in report.rows:
        table.add_row(
            row.backend,
            row.precision,
            row.device,
            f"{row.p50_ms:.1f}",
            f"{row.p99_ms:.1f}",
            f"{row.speedup:.2f}x",
        )
    click.echo(f"Pixels to masks, one image a call, on {report.hardware['cores']} cores of {report.hardware['cpu']}:")
    Console(markup=False, highlight=False).print(table)
    for loss in report.int8_losses():
        click.echo(loss)
    for skipped in report.skipped:
        click.echo(f"{skipped.backend} was not timed. {skipped.reason}")
