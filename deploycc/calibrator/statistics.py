"""The distribution of every activation, gathered in one pass and in fixed memory."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from deploycc.calibrator.probe import Probe
from deploycc.errors import InputError
from deploycc.precision.fp16 import half_candidates
from deploycc.precision.layers import quantized_sides
from deploycc.tensors.samples import Sample

_SAMPLES = 1 << 17  # About how many values of a tensor go into its histogram, for each image.
_BINS = 1 << 15
# A bin is a magnitude's top 16 bits: 128 bins an octave over all of FP32, so no range is needed in advance.
EDGES = (np.arange(0x7F80, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)


class Distribution:
    """The extremes are exact. The histogram is of magnitudes, and leaves out zeros, which lose nothing."""

    def __init__(self) -> None:
        self.low, self.high, self.elements = 0.0, 0.0, 0
        self._counts = np.zeros(_BINS, np.int64)

    def add(self, sample: NDArray[np.float32], low: float, high: float, elements: int) -> None:
        self.low, self.high, self.elements = min(self.low, low), max(self.high, high), self.elements + elements
        self._counts += np.bincount(np.abs(sample).view(np.uint32) >> 16, minlength=_BINS)

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def counts(self) -> NDArray[np.int64]:
        """Of the values between each of `EDGES` and the next."""
        return np.concatenate([[0], self._counts[1 : len(EDGES) - 1]])


def gather_statistics(probe: Probe, samples: Sequence[Sample]) -> dict[str, Distribution]:
    """A tensor that never had a real row is left out."""
    g = probe.g
    sides = {each.name: each for each in quantized_sides(probe.graph)}
    for tensor in ({each.name: each for each in half_candidates(probe.graph)} | sides).values():
        flat = probe.value(tensor).reshape(-1)
        size = flat.size(0)
        stride = size // (2 * _SAMPLES) * 2 + 1  # Odd, so that it does not keep to a few columns.
        extremes = g.ReduceMin(flat, keepdims=0), g.ReduceMax(flat, keepdims=0)
        probe.measure(tensor.name, tensor, g.Slice(flat, [0], size, [0], stride), *extremes, size)
    statistics: dict[str, Distribution] = defaultdict(Distribution)
    for name, (sample, low, high, elements) in probe.run(samples, "Measuring activations"):
        if not elements[0]:
            continue
        # A mask may hold infinity, and is then too wide for FP16. A dense layer may not.
        if np.isnan([low, high]).any() or np.isnan(sample).any() or (name in sides and np.isinf([low, high]).any()):
            raise InputError(f"The FP32 model itself gives NaN or infinity at {name}. Check its weights.")
        statistics[name].add(sample, float(np.nan_to_num(low)), float(np.nan_to_num(high)), int(elements[0]))
    return dict(statistics)
