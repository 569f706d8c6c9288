"""What a calibration found, as data, as text and as one HTML page that needs nothing else."""

from collections import Counter
from html import escape
from typing import Literal

from deploycc.bundle.calibration import Target
from deploycc.calibrator.guard import METRICS, Ap
from deploycc.record import Record

TITLES: dict[Target, str] = {"tensorrt": "TensorRT", "onnxruntime": "ONNX Runtime"}


class Placement(Record):
    precision: Literal["int8", "fp16", "fp32"]
    reason: str = ""


class Layer(Record):
    name: str
    share: float  # Of all multiply-adds.
    sensitivity: float | None  # None if INT8 was never an option.
    placements: dict[Target, Placement]


class Row(Record):
    title: str
    ap: Ap | None
    int8_share: float | None = None


class Report(Record):
    model: str
    method: str
    images: int
    held_out: int
    annotated: bool
    metrics: tuple[str, ...]  # The fields of `Ap` that were measured.
    max_drop: float
    rows: tuple[Row, ...]  # FP32 first.
    layers: tuple[Layer, ...]  # In the order in which they run.

    def summary(self) -> str:
        against = "their annotations" if self.annotated else "the FP32 model's confident detections"
        kind = "images"
        if "agreement" in self.metrics:
            kind, against = "samples", "the FP32 model, as 100 less the worst output's error in percent"
        start = f"Ranges by {self.method} from {self.images} {kind}."
        if not self.held_out:
            return f"{start} Accuracy was NOT measured: the guard is off."
        if self.rows[0].ap is None:
            return f"{start} Accuracy was NOT measured: the {self.held_out} held-out images have nothing in {against}."
        limit = f"{METRICS[self.metrics[-1]]} may drop by {self.max_drop:g}"
        return f"{start} Accuracy on {self.held_out} held-out {kind}, against {against}; {limit}."

    def accuracy_table(self) -> list[list[str]]:
        titles = [METRICS[name][0].upper() + METRICS[name][1:] for name in self.metrics]
        table, reference = [["Precision", *titles, f"{titles[-1]} drop", "Multiply-adds in INT8"]], self.rows[0].ap
        for row in self.rows:
            scores = []
            if row.ap and reference:
                scores = [*(getattr(row.ap, name) for name in self.metrics), reference.held - row.ap.held]
            share = "" if row.int8_share is None else f"{row.int8_share:.1%}"
            table.append([row.title, *([f"{value:.1f}" for value in scores] or [""] * (len(titles) + 1)), share])
        return table

    def kept(self) -> list[tuple[Layer, Target, Placement]]:
        return [(layer, *item) for layer in self.layers for item in layer.placements.items() if item[1].reason]

    def __str__(self) -> str:
        table = self.accuracy_table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [self.summary(), ""]
        lines += ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in table]
        reasons = Counter((TITLES[target], each.precision.upper(), each.reason) for _, target, each in self.kept())
        lines += ["", "Layers in higher precision:"] * bool(reasons)
        lines += [
            f"  {target}, {count} in {kind}: {reason}" for (target, kind, reason), count in sorted(reasons.items())
        ]
        ranked = sorted(
            (layer for layer in self.layers if layer.sensitivity), key=lambda layer: -(layer.sensitivity or 0)
        )
        if ranked:
            lines.append("Most sensitive: " + ", ".join(f"{each.name} ({each.sensitivity:.1%})" for each in ranked[:3]))
        return "\n".join(lines)

    def html(self) -> str:
        kept = [["Layer", "Target", "Precision", "Why"]]
        kept += [
            [layer.name, TITLES[target], each.precision.upper(), each.reason] for layer, target, each in self.kept()
        ]
        return _PAGE.format(
            model=escape(self.model),
            summary=escape(self.summary()),
            accuracy=_table(self.accuracy_table(), "numbers"),
            plot=self._plot(),
            kept=_table(kept, "") if kept[1:] else "<p>None.</p>",
        )

    def _plot(self) -> str:
        measured = [(layer, layer.sensitivity) for layer in self.layers if layer.sensitivity is not None]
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


GUARD_REASON = "the guard moved it, as one of the most sensitive"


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
