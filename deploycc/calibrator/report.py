"""What a calibration found, as data and as text."""

from collections import Counter
from typing import Literal

from deploycc.bundle.calibration import Target
from deploycc.calibrator.guard import METRICS, Ap
from deploycc.record import Record

TITLES: dict[Target, str] = {"tensorrt": "TensorRT", "onnxruntime": "ONNX Runtime"}
GUARD_REASON = "the guard moved it, as one of the most sensitive"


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
