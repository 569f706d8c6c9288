"""Pair up the rows that NMS kept. Below FP32, rounding changes their order, and which marginal ones are there."""

from collections.abc import Mapping

import numpy as np

from deploycc.bundle.signature import Padding
from deploycc.data.inputs import Arrays

_FARTHEST = 0.25  # Between the rows of a pair, in standard deviations.


def paired(expected: Arrays, actual: Arrays, padded: Mapping[str, Padding]) -> tuple[Arrays, Arrays, int, int]:
    """Both sides with only the rows that pair up, in the same order; then how many rows did, and of how many."""
    expected, actual, kept, total = dict(expected), dict(actual), 0, 0
    for count in {each.count for each in padded.values()}:
        axes = {name: each.axis for name, each in padded.items() if each.count == count}
        lengths = [next(side[name].shape[axis] for name, axis in axes.items()) for side in (expected, actual)]
        ours = theirs = np.zeros(0, int)
        if all(lengths):
            distances = 1e-9 * np.abs(np.subtract.outer(*map(np.arange, lengths)))  # Equal rows pair in order.
            for name, axis in axes.items():
                a, b = (np.moveaxis(side[name], axis, 0).astype(float) for side in (expected, actual))
                a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
                # An index or a label must be the same.
                unit = 1 if expected[name].dtype.kind == "i" else a.shape[1] * max(a.var(), (a**2).mean() / 100, 1e-12)
                distances += (np.add.outer((a**2).sum(1), (b**2).sum(1)) - 2 * a @ b.T) / unit
            nearest, rows = distances.argmin(1), np.arange(lengths[0])
            theirs = rows[(distances.argmin(0)[nearest] == rows) & (distances[rows, nearest] < _FARTHEST**2)]
            ours = nearest[theirs]
        for name, axis in axes.items():
            expected[name], actual[name] = expected[name].take(theirs, axis), actual[name].take(ours, axis)
        kept, total = kept + 2 * len(ours), total + sum(lengths)
    return expected, actual, kept, total
