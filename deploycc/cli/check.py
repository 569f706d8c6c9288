"""Commands that measure a bundle against its source model."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from deploycc.cli import options

if TYPE_CHECKING:
    from deploycc.bundle.manifest import Precision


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
    options.save_report(report, json_file)
    click.get_current_context().exit(0 if report.matches else 1)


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
    options.save_report(report, json_file)
