"""What a benchmark found. docs/bench.md describes each field."""

from typing import Literal, Self

import numpy as np
from pydantic import Field

from deploycc.benchmark.timing import Times
from deploycc.bundle.manifest import Precision
from deploycc.record import Record

Kind = Literal["dense", "plugin", "reformat", "other"]


class Latency(Record):
    p50_ms: float
    p90_ms: float
    p99_ms: float
    spread: float  # The interquartile range, as a share of p50.
    calls: int

    @classmethod
    def of(cls, times: Times, **fields: object) -> Self:
        p25, p50, p75, p90, p99 = np.percentile(times, [25, 50, 75, 90, 99])
        return cls(p50_ms=p50, p90_ms=p90, p99_ms=p99, spread=(p75 - p25) / p50, calls=len(times), **fields)


class Check(Record):
    verdict: Literal["match", "mismatch", "inconclusive"]  # The last if there was nothing to compare.
    tolerance: Precision  # Whose tolerance applied.
    detail: str


class Stage(Record):
    name: str
    kind: Kind
    ms: float
    operators: dict[str, float] = Field(default={})  # Its slowest ONNX operators or TensorRT layers.


class Profile(Record):
    stages: tuple[Stage, ...]
    plugins_ms: float
    outside_dense_share: float
    reformats_into_plugins: tuple[str, ...] = ()


class Row(Latency):
    """Its own times are those of the whole job."""

    backend: str
    precision: str
    device: str
    baseline: bool
    check: Check
    speedup: float  # The median, over pairs of calls on the same image, of eager's time divided by this row's.
    speedup_over_best: float  # The same against the fastest baseline.
    engine: Latency | None = None
    throughput: dict[int, float] = Field(default={})  # By batch size, the engine's inputs a second.
    peak_memory_mib: float | None = None  # Of the row's device.
    profile: Profile | None = None

    @property
    def title(self) -> str:
        return f"{self.backend} {self.precision}"


class Skipped(Record):
    backend: str
    precision: str | None = None
    reason: str
    failed: bool = False  # Whether it is a row of ours that ran and did not match.

    def __str__(self) -> str:
        return f"{' '.join(filter(None, (self.backend, self.precision)))} was not timed. {self.reason}"


class Report(Record):
    model: str
    job: str  # What a row's own times cover.
    hardware: dict[str, str | int | None]
    versions: dict[str, str | None]
    images: int
    best_baseline: str
    rows: tuple[Row, ...]
    skipped: tuple[Skipped, ...]

    def row(self, backend: str, precision: str = "fp32") -> Row | None:
        return next((row for row in self.rows if (row.backend, row.precision) == (backend, precision)), None)

    def heading(self) -> str:
        gpu = f"{self.hardware['gpu']} and " if self.hardware["gpu"] else ""
        return f"{self.job}, on {gpu}{self.hardware['cores']} cores of {self.hardware['cpu']}"

    def notes(self) -> list[str]:
        """What someone who quotes the figures must know."""
        notes = [
            f"INT8 is no faster than {other.precision} on {row.backend} here, so it only costs accuracy."
            for row in self.rows
            for other in self.rows
            if row.precision == "int8"
            and other is not row
            and other.backend == row.backend
            and other.speedup >= row.speedup
        ]
        if unproved := [row.title for row in self.rows if row.check.verdict == "inconclusive"]:
            notes.append(
                f"Nothing was found to compare, so these are unchecked, and busy images will take longer: "
                f"{', '.join(unproved)}. Give --images that show what the model was trained on."
            )
        if (calls := min(row.calls for row in self.rows)) < 100:
            notes.append(f"With so few calls ({calls}), p99 is about the slowest. Raise --seconds before quoting it.")
        if self.hardware["torch_threads"] == 1 != self.hardware["cores"]:
            notes.append("PyTorch has one thread here, which slows its rows on the CPU. Is OMP_NUM_THREADS set?")
        return [*notes, *map(str, self.skipped)]
