"""Commands that measure a bundle against its source model."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from deploycc.cli import options
from deploycc.cli.reports import Reports, save_report

if TYPE_CHECKING:
    from deploycc.bundle.manifest import Precision


@click.command(short_help="Check that a bundle gives the source model's results.")
@options.bundle
@options.samples("Photos with objects in them.")
@options.json_file
@options.run
@options.source
def verify(
    bundle: Path,
    images: Path | None,
    json_file: Path | None,
    backend: str | None,
    precision: Precision | None,
    source: str | None,
    weights: Path | None,
) -> None:
    """Check that BUNDLE gives the source model's detections, or its raw outputs. Exits with 1 if it does not."""
    model = options.open_source(bundle, source, weights)
    from deploycc.evaluate.verify import verify

    with Reports() as reports:
        report = reports.show(lambda: verify(bundle, images, backend=backend, precision=precision, source=model))
        save_report(report, json_file)
        if not report.matches:
            click.get_current_context().exit(1)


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

    model = options.torch_source(bundle, run["backend"], source, weights)
    with Reports() as reports:
        save_report(reports.show(lambda: evaluate_coco(bundle, images, annotations, source=model, **run)), json_file)
