"""A calibration report as one HTML page that needs nothing else."""

from html import escape

from deploycc.calibrator.report import GUARD_REASON, TITLES, Report


def page(report: Report) -> str:
    kept = [["Layer", "Target", "Precision", "Why"]]
    kept += [[layer.name, TITLES[target], each.precision.upper(), each.reason] for layer, target, each in report.kept()]
    return _PAGE.format(
        model=escape(report.model),
        summary=escape(report.summary()),
        accuracy=_table(report.accuracy_table(), "numbers"),
        plot=_plot(report),
        kept=_table(kept, "") if kept[1:] else "<p>None.</p>",
    )


def _plot(report: Report) -> str:
    measured = [(layer, layer.sensitivity) for layer in report.layers if layer.sensitivity is not None]
    if not measured:
        return "<p>No layer was measured in INT8.</p>"
    longest, bars = max(value for _, value in measured) or 1, []
    for at, (layer, value) in enumerate(measured):
        y, width = 16 * at, 400 * value / longest
        moved = any(each.reason == GUARD_REASON for each in layer.placements.values())
        bars.append(
            f'<text x="340" y="{y + 12}" text-anchor="end">{escape(layer.name)}</text>'
            f'<rect x="348" y="{y + 2}" width="{width:.1f}" height="12" class="{"moved" if moved else "kept"}"/>'
            f'<text x="{354 + width:.1f}" y="{y + 12}">{value:.1%}{", moved" * moved}</text>'
        )
    size = f'viewBox="0 0 860 {16 * len(bars)}"'
    return f'<svg {size} role="img" aria-label="Sensitivity by layer">{"".join(bars)}</svg>'


def _table(rows: list[list[str]], kind: str) -> str:
    def line(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f'<table class="{kind}">{line(rows[0], "th")}{"".join(line(row, "td") for row in rows[1:])}</table>'


_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Calibration of {model}</title>
<style>
:root {{ color-scheme: light dark; }}
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 860px; margin: 2em auto; padding: 0 1em; }}
table {{ border-collapse: collapse; width: 100%; }}
th, td {{ text-align: left; padding: 0.25em 0.6em; border-bottom: 1px solid #8884; }}
td:not(:last-child) {{ white-space: nowrap; }}
.numbers :is(th, td):not(:first-child) {{ text-align: right; font-variant-numeric: tabular-nums; }}
svg text {{ font-size: 12px; fill: currentColor; }}
.kept {{ fill: #3b7dd8; }}
.moved {{ fill: #e08a1e; }}
</style>
<h1>Calibration of {model}</h1>
<h2>Accuracy by precision</h2>
<p>{summary} Everything was measured on the CPU; the FP16 and TensorRT rows reproduce an engine's arithmetic there.</p>
{accuracy}
<h2>Layers in higher precision</h2>
{kept}
<h2>Sensitivity by layer</h2>
<p>The error that INT8 adds in each layer alone, as a share of that layer's result. Layers are in graph order.</p>
{plot}
</html>
"""
