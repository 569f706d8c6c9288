"""A report as one HTML page. It has no scripts and loads nothing, and its charts are styled boxes."""

from collections.abc import Iterable, Iterator, Mapping
from html import escape

from deploycc.benchmark.report import Report
from deploycc.benchmark.table import Table, figure, tables

Bar = tuple[str, float, str, str]  # Its label, length, caption and style.

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin-top: 2.5rem } h3 { font-size: 1rem }
.scroll { overflow-x: auto; margin-top: 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .2rem .7rem; text-align: left; border-bottom: 1px solid #8884 }
.number { text-align: right }
.chart { display: grid; grid-template-columns: minmax(6rem, 19rem) 1fr; gap: .25rem .8rem; align-items: center }
.chart > span { text-align: right }
.chart > div { display: flex; gap: .5rem; align-items: center; white-space: nowrap; min-width: 0 }
.bar { height: 1.1rem; min-width: 1px; flex: none; border-radius: 2px; background: #8b949e; print-color-adjust: exact }
.ours, .dense { background: #2f7ed8 } .plugin { background: #e8833a }
</style>"""


def _chart(title: str, bars: Iterable[Bar]) -> Iterator[str]:
    if not (bars := [*bars]):
        return
    longest = max(length for _, length, _, _ in bars) or 1
    yield f'<h3>{escape(title)}</h3><div class="chart">'
    for label, length, caption, style in bars:
        yield (
            f'<span>{escape(label)}</span><div><i class="bar {style}" '
            f'style="width: calc((100% - 7rem) * {length / longest:.4f})"></i>{escape(caption)}</div>'
        )
    yield "</div>"


def _table(table: Table) -> Iterator[str]:
    yield '<div class="scroll"><table>'
    for tag, row in (("th", table.columns), *(("td", row) for row in table.rows)):
        starts = [tag] * table.labels + [f'{tag} class="number"'] * len(row)
        yield "<tr>" + "".join(f"<{start}>{escape(cell)}</{tag}>" for start, cell in zip(starts, row, strict=False))
    yield "</table></div>"


def _charts(report: Report) -> Iterator[list[str]]:
    """Those of each of `tables(report)`."""
    rows = [(row, "" if row.baseline else "ours") for row in report.rows]
    times = ((row.title, row.p50_ms, f"{figure(row.p50_ms)} ms, {row.speedup:.2f}x", style) for row, style in rows)
    memory = ((row.title, mib, figure(mib), style) for row, style in rows if (mib := row.peak_memory_mib) is not None)
    yield [
        *_chart("Median time and speed-up over the first row; baselines are grey", times),
        *_chart("Peak MiB", memory),
    ]
    rates = (
        (f"{row.title}, batch {batch}", rate, figure(rate), style)
        for row, style in rows
        for batch, rate in row.throughput.items()
    )
    yield [*_chart("Inputs a second", rates)]
    for profile in filter(None, (row.profile for row in report.rows)):
        yield [*_chart("Mean ms", ((s.name, s.ms, figure(s.ms), s.kind) for s in profile.stages))]


def _facts(title: str, facts: Mapping[str, object]) -> Iterator[str]:
    yield f"<h2>{title}</h2>"
    yield from _table(Table(title, ["", ""], [[name, str(value)] for name, value in facts.items() if value], 2))


def page(report: Report) -> str:
    title = escape(f"deploycc bench: {report.model}")
    parts = [_HEAD, f"<title>{title}</title><h1>{title}</h1>"]
    for table, charts in zip(tables(report), _charts(report), strict=False):
        parts += [f"<h2>{escape(table.title)}</h2>", *charts, *_table(table)]
    if notes := report.notes():
        parts += ["<h2>Notes</h2><ul>", *(f"<li>{escape(note)}" for note in notes), "</ul>"]
    checks = {row.title: f"{row.check.detail}, at the {row.check.tolerance} tolerance" for row in report.rows}
    parts += _facts("Checks against the source model", checks)
    parts += _facts("The run", {"inputs": report.images} | report.hardware | report.versions)
    return "\n".join([*parts, "</html>\n"])
