"""How far raw outputs are from the source's. `verify` and the INT8 guard both use this measure."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deploycc.bundle.manifest import Precision
from deploycc.bundle.signature import Padding
from deploycc.data.inputs import Arrays
from deploycc.record import Record
from deploycc.tensors.rows import paired


class Tolerance(Record):
    error: float  # Of an output over all samples.
    sample_error: float  # Of an output in any one sample.
    peak_error: float | None = None  # Of any one float, as a share of the output's largest magnitude.
    unpaired: float = 0  # The share of the rows after an NMS that only one side has.


_INT8 = Tolerance(error=0.2, sample_error=0.5, unpaired=0.4)
TOLERANCES: dict[Precision, Tolerance] = {
    "fp32": Tolerance(error=1e-4, sample_error=3e-4, peak_error=1e-3),
    "fp16": Tolerance(error=0.02, sample_error=0.06, unpaired=0.1),
    "int8": _INT8,
    "int8-tensorrt": _INT8,
}


class Difference(Record):
    """For floats, an error is the root-mean-square difference as a share of the source's standard deviation, so a
    constant answer has an error of at least 1. For integers it is the share that differs."""

    error: float
    sample_error: float
    worst_sample: str
    peak_error: float
    max_abs_error: float
    unpaired: float = 0
    fault: str | None  # Another shape, or NaN or infinity in other places. That sample's error counts as 1.
    informative: bool  # Whether the source gave any finite value but zero.

    def within(self, tolerance: Tolerance) -> bool:
        return (
            not self.fault
            and self.unpaired <= tolerance.unpaired
            and self.error <= tolerance.error
            and self.sample_error <= tolerance.sample_error
            and self.peak_error <= (tolerance.peak_error or np.inf)
        )


class _Sums(NamedTuple):
    size: float
    total: float
    squares: float
    errors: float

    def spread(self) -> float:
        """The variance. An output that barely varies is held to a tenth of its magnitude instead."""
        mean_square = self.squares / max(self.size, 1)
        return max(mean_square - (self.total / max(self.size, 1)) ** 2, mean_square / 100, 1e-12)


class _Tally:
    """One output's sums, so that memory does not grow with the size of the samples."""

    def __init__(self) -> None:
        self.sums: dict[str, _Sums] = {}
        self.faults: dict[str, str] = {}
        self.floats, self.largest, self.peak = True, 0.0, 0.0

    def add(self, sample: str, expected: NDArray[Any], actual: NDArray[Any]) -> None:
        self.floats = expected.dtype.kind == "f"
        if expected.shape != actual.shape:
            self.faults[sample] = f"the shape is {list(actual.shape)}, not {list(expected.shape)}"
            return
        # A mask's stand-in for minus infinity must be there, but would hide every other error.
        finite = np.abs(expected, dtype=np.float64) < 1e30
        wanted, got = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
        if not np.isfinite(got).all() or not np.allclose(actual[~finite], expected[~finite], 1e-3, equal_nan=True):
            self.faults[sample] = "NaN or infinity is in other places"
            return
        off = np.abs(got - wanted)
        errors = np.square(off).sum() if self.floats else np.count_nonzero(off)
        self.sums[sample] = _Sums(wanted.size, wanted.sum(), np.square(wanted).sum(), float(errors))
        self.largest, self.peak = max(self.largest, np.abs(wanted).max(initial=0)), max(self.peak, off.max(initial=0))

    def difference(self) -> Difference:
        whole = _Sums(*np.sum([(0, 0, 0, 0), *self.sums.values()], 0))

        def error(sums: _Sums) -> float:
            mean = sums.errors / max(sums.size, 1)
            return float(np.sqrt(mean / max(sums.spread(), whole.spread())) if self.floats else mean)

        each = {name: error(sums) for name, sums in self.sums.items()} | dict.fromkeys(self.faults, 1.0)
        worst = next(iter(self.faults), None) or max(each, key=each.__getitem__)
        return Difference(
            error=max(error(whole), len(self.faults) / len(each)),
            sample_error=each[worst],
            worst_sample=worst,
            peak_error=self.peak / max(self.largest, 1e-6) if self.floats else 0,
            max_abs_error=self.peak,
            fault=self.faults.get(worst),
            informative=self.largest > 0,
        )


def verdict(outputs: Mapping[str, Difference], tolerance: Tolerance) -> Literal["match", "mismatch", "inconclusive"]:
    """The last if the source gave nothing but zeros."""
    if not all(each.within(tolerance) for each in outputs.values()):
        return "mismatch"
    return "match" if any(each.informative for each in outputs.values()) else "inconclusive"


def compare(
    runs: Iterable[tuple[str, Arrays, Arrays]], padded: Mapping[str, Padding] | None = None
) -> dict[str, Difference]:
    """From each sample's name, the source's outputs and ours, to each output's difference.

    The rows of the `padded` outputs are paired up first, in whatever order they come.
    """
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    kept = total = 0
    for sample, *sides in runs:
        expected, actual, pairs, rows = paired(sides[0], sides[1], padded or {})
        kept, total = kept + pairs, total + rows
        for name, values in expected.items():
            tallies[name].add(sample, np.atleast_1d(values), np.atleast_1d(actual[name]))
    share = {"unpaired": (total - kept) / max(total, 1)}
    return {
        name: tally.difference().model_copy(update=share if name in (padded or ()) else {})
        for name, tally in tallies.items()
    }
