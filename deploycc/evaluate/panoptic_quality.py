"""Panoptic quality (Kirillov et al., 2019), by the rules of COCO's own evaluator."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Segmentation:
    """One image's segments."""

    segments: NDArray[np.integer[Any]]  # [H, W]: the row + 1, or 0 for void
    labels: NDArray[np.integer[Any]]  # [N]
    crowds: Collection[int] = ()  # The rows that hold a crowd of things, not one. Only the truth has any.


@dataclass
class PanopticQuality:
    """Call `add` for each image, then `figures`. Memory does not grow with the images."""

    things: Collection[int]  # The labels that have instances. The others are stuff.
    # For each label: the sum of the matches' IoU, and the numbers of matches, false segments and missed ones.
    _tallies: defaultdict[int, NDArray[np.float64]] = field(default_factory=lambda: defaultdict(lambda: np.zeros(4)))

    def add(self, truth: Segmentation, found: Segmentation) -> None:
        """Segments match if they have one label and an IoU above 0.5, leaving out what the truth calls void.

        A crowd is never matched or missed. An unmatched segment is not false if over half of it lies on void or on
        a crowd of its own label. A row without pixels counts for nothing.
        """
        shape = (len(truth.labels) + 1, len(found.labels) + 1)
        pairs = np.ravel_multi_index((truth.segments, found.segments), shape)
        table = np.bincount(pairs.ravel(), minlength=shape[0] * shape[1]).reshape(shape)
        shared, on_void = table[1:, 1:], table[0, 1:]
        true_areas, found_areas = table[1:].sum(1), table[:, 1:].sum(0)
        crowd = np.isin(np.arange(len(truth.labels)), list(truth.crowds))
        union = true_areas[:, None] + found_areas - shared - on_void
        matches = (truth.labels[:, None] == found.labels) & ~crowd[:, None] & (2 * shared > union)

        for row, column in zip(*matches.nonzero(), strict=True):
            self._tallies[int(truth.labels[row])][:2] += shared[row, column] / union[row, column], 1
        for label in truth.labels[~matches.any(1) & ~crowd & (true_areas > 0)].tolist():
            self._tallies[label][3] += 1
        # Of several crowds with one label, COCO's evaluator heeds only the last.
        crowd_of = {int(truth.labels[row]): row for row in sorted(truth.crowds)}
        for column in np.flatnonzero(~matches.any(0) & (found_areas > 0)):
            label = int(found.labels[column])
            excused = on_void[column] + (shared[crowd_of[label], column] if label in crowd_of else 0)
            if 2 * excused <= found_areas[column]:
                self._tallies[label][2] += 1

    def figures(self) -> dict[str, float]:
        """PQ, SQ and RQ in 0..100, as means over the labels that occur; then PQ_things, PQ_stuff and so on.

        A group in which no label occurs is left out.
        """
        figures = {}
        things = {label for label in self._tallies if label in self.things}
        for suffix, labels in (("", {*self._tallies}), ("_things", things), ("_stuff", self._tallies.keys() - things)):
            if labels:
                overlap, matched, false, missed = np.array([self._tallies[label] for label in sorted(labels)]).T
                sq, rq = overlap / np.maximum(matched, 1), matched / (matched + (false + missed) / 2)
                for name, values in (("PQ", sq * rq), ("SQ", sq), ("RQ", rq)):
                    figures[name + suffix] = 100 * float(values.mean())
        return figures
