"""Commands that measure a bundle against its source model."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from deploycc import builtin
from deploycc.cli import options

if TYPE_CHECKING:
    from deploycc.bundle.manifest import Precision
    from deploycc.evaluate.bench import Report
    from deploycc.record import Record


def _save(report: Record, path: Path | None) -> None:
    from deploycc.files import replacing

    if path:
        with replacing(path) as file:
            file.write(report.model_dump_json(indent=2).encode() + b"\n")


@click.command(short_help="Check that a bundle gives the source model's detections.")
@options.bundle
@click.option("--images", type=options.PATH, required=True, metavar="DIR", help="Photos with objects in them.")
@options.json_file
@options.run
@options.source
def verify(
    bundle: Path,
    images: Path,
    json_file: Path | None,
    backend: str | None,
    precision: Precision | None,
    source: str | None,
    weights: Path | None,
) -> None:
    """Check that BUNDLE gives the source model's detections. Exits with 1 if it does not."""
    from deploycc.bundle.store import Bundle

    opened = Bundle.open(bundle)
    from deploycc.evaluate.verify import verify
    from deploycc.sources.saved import source_of

    report = verify(bundle, images, backend=backend, precision=precision, source=source_of(opened, source, weights))
    click.echo(report)
    _save(report, json_file)
    click.get_current_context().exit(0 if report.matches else 1)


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
    _save(report, json_file)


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


@click.command("eval", short_help="Measure COCO AP or PQ against annotations.")
@options.bundle
@click.option("--images", type=options.PATH, required=True, metavar="DIR")
@click.option("--annotations", type=options.PATH, required=True, help="A COCO JSON file.")
@options.json_file
@options.run
@options.source
def eval_(
    bundle: Path,
    images: Path,
    annotations: Path,
    json_file: Path | None,
    source: str | None,
    weights: Path | None,
    **run: Any,
) -> None:
    """Measure BUNDLE's COCO AP, or a panoptic model's PQ, on the images that the annotations list."""
    from deploycc.evaluate.accuracy import evaluate_coco

    report = evaluate_coco(
        bundle, images, annotations, source=options.torch_source(bundle, run["backend"], source, weights), **run
    )
    click.echo(report)
    _save(report, json_file)
