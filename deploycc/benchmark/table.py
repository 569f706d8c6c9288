"""A report as tables of text, which the terminal and the HTML page both show."""

from collections.abc import Iterator
from typing import NamedTuple

import click
from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable

from deploycc.benchmark.report import Latency, Profile, Report


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]
    labels: int  # How many columns of words come before the numbers.


def figure(value: float | None) -> str:
    """At least three significant digits, down to a hundredth."""
    return "-" if value is None else f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


_LATENCY = ["p50 ms", "p90 ms", "p99 ms", "spread"]


def _latency(times: Latency) -> list[str]:
    return [*map(figure, (times.p50_ms, times.p90_ms, times.p99_ms)), f"{times.spread:.0%}"]


def stage_table(title: str, profile: Profile) -> Table:
    total = sum(stage.ms for stage in profile.stages) or 1
    return Table(
        f"{title} by stage: {profile.outside_dense_share:.1%} outside the dense layers, "
        f"{figure(profile.plugins_ms)} ms in the plugins' ops",
        ["stage", "kind", "ms", "share"],
        [[stage.name, stage.kind, figure(stage.ms), f"{stage.ms / total:.1%}"] for stage in profile.stages],
        2,
    )


def tables(report: Report) -> Iterator[Table]:
    rows = report.rows
    devices, memory = len({row.device for row in rows}) > 1, any(row.peak_memory_mib is not None for row in rows)
    labels = ["backend", "precision", *["device"] * devices]
    names = [[row.backend, row.precision, *[row.device] * devices] for row in rows]
    yield Table(
        f"{report.heading()}. The fastest baseline is {report.best_baseline}",
        [
            *labels,
            *_LATENCY,
            "vs eager" if rows[0].backend == "eager" else "vs source",
            "vs fastest",
            *["peak MiB"] * memory,
        ],
        [
            [*name, *_latency(row), f"{row.speedup:.2f}x", f"{row.speedup_over_best:.2f}x"]
            + [figure(row.peak_memory_mib)] * memory
            for name, row in zip(names, rows, strict=True)
        ],
        len(labels),
    )
    batches = sorted({batch for row in rows for batch in row.throughput})
    if alone := [
        [*name, *_latency(row.engine), *(figure(row.throughput.get(batch)) for batch in batches)]
        for name, row in zip(names, rows, strict=True)
        if row.engine
    ]:
        columns = [*labels, *_LATENCY, *(f"batch {batch}" for batch in batches)]
        yield Table("The engine alone, and its inputs a second by batch size", columns, alone, len(labels))
    yield from (stage_table(row.title, row.profile) for row in rows if row.profile)


def print_table(table: Table) -> None:
    columns = (
        Column(title, justify="left" if at < table.labels else "right") for at, title in enumerate(table.columns)
    )
    shown = RichTable(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for row in table.rows:
        shown.add_row(*row)
    click.echo(f"{table.title}:")
    # Wider than any table, so that a narrow terminal or a pipe never cuts a figure short.
    Console(markup=False, highlight=False, emoji=False, width=240).print(shown)
    click.echo()


def show(report: Report) -> None:
    for table in tables(report):
        print_table(table)
    for note in report.notes():
        click.echo(note)
