"""The `bench` command."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from deploycc.benchmark import BASELINES
from deploycc.cli import options
from deploycc.cli.reports import Reports, save_report
from deploycc.errors import DeployccError


@click.command(short_help="Time the source model at its best beside each backend.")
@options.bundle
@options.samples("Photos, of which the first 8 are used.  [default: built-in pictures]")
@click.option(
    "--baseline",
    "baselines",
    type=click.Choice(BASELINES),
    multiple=True,
    callback=lambda _context, _option, names: names or None,
    help="Repeat for more. Eager always runs. Compiling takes minutes.  [default: all, with one compile row]",
)
@click.option(
    "--batch",
    "batches",
    type=click.IntRange(min=1),
    multiple=True,
    metavar="N",
    help="A batch size for throughput; repeat for more.  [default: 1, 2, 4 and 8, within the bundle's limit]",
)
@click.option(
    "--seconds", type=click.FloatRange(0, 86400), default=5, show_default=True, help="The least time to measure."
)
@click.option("--quick", is_flag=True, help="Leave out engine-only times, throughput, memory and stages.")
@options.json_file
@click.option("--html", type=click.Path(path_type=Path, dir_okay=False), help="Write a page with charts to this file.")
@options.run
@options.source
def bench(
    bundle: Path, json_file: Path | None, html: Path | None, source: str | None, weights: Path | None, **choices: Any
) -> None:
    """Time the source model at its best beside each backend and precision, from decoded pixels to full-size masks.

    Each row is checked against the source model first. The exit status is 1 if one of the bundle's does not match.
    """
    from deploycc.bundle.store import open_bundle

    opened = open_bundle(bundle)  # Before the seconds that importing PyTorch takes.
    from deploycc.benchmark.page import page
    from deploycc.benchmark.run import bench
    from deploycc.benchmark.table import show
    from deploycc.files import replacing

    with Reports() as reports:
        report = reports.of(lambda: bench(opened, options.open_source(bundle, source, weights), **choices))
        show(report)
        save_report(report, json_file)
        if html:
            with replacing(html) as file:
                file.write(page(report).encode(errors="replace"))
        if failed := [f"{row.backend} {row.precision or ''}".strip() for row in report.skipped if row.failed]:
            raise DeployccError(f"These rows do not match the source model: {', '.join(failed)}.")
