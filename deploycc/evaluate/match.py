"""Pair one image's detections with the source model's, one to one."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploycc.bundle.manifest import Postprocess, Precision
from deploycc.data.detections import Detections
from deploycc.forms import form_of
from deploycc.record import Record


class Tolerance(Record):
    score: float
    box_pixels: float
    box_share: float  # Of the box's longer side, where that allows more.
    mask_iou: float
    nms_iou: float  # How near to the NMS threshold an overlap counts as on it.
    unmatched_share: float  # Of all detections, rounded up.
    stage_error: float  # For naming the stage, not for the verdict.

    def allows(self, matched: int, unmatched: int) -> bool:
        return unmatched <= math.ceil(self.unmatched_share * (matched + unmatched))


# FP16 moves scores by up to a hundredth, which is enough to change which of two overlapping boxes wins NMS.
# So it cannot be held to FP32's rule. docs/verify.md gives the measurements behind these figures.
TOLERANCES: dict[Precision, Tolerance] = {
    "fp32": Tolerance(
        score=1e-3,
        box_pixels=0.5,
        box_share=0,
        mask_iou=0.99,
        nms_iou=1e-3,
        unmatched_share=0,
        stage_error=1e-3,
    ),
    "fp16": Tolerance(
        score=0.02, box_pixels=1, box_share=0.02, mask_iou=0.9, nms_iou=0.02, unmatched_share=0.05, stage_error=0.03
    ),
    "int8": Tolerance(
        score=0.15, box_pixels=2, box_share=0.1, mask_iou=0.8, nms_iou=0.1, unmatched_share=0.2, stage_error=0.5
    ),
}
TOLERANCES["int8-tensorrt"] = TOLERANCES["int8"]


@dataclass
class Comparison:
    pairs: list[tuple[int, int]]  # Indices into the expected and the actual detections; masks may differ.
    score_errors: list[float]  # For each pair, as are the next two.
    box_errors: list[float]
    mask_ious: list[float]  # Or the share of keypoints that agree.
    missing: list[int]  # Expected detections with no partner,
    extra: list[int]  # actual ones with none,
    wrong_masks: list[int]  # and positions in `pairs` whose masks differ.
    left_out: int  # With no partner, but on a threshold or the cut-off.

    def leave_out(self, positions: Collection[int]) -> None:
        """Of these pairs, whose masks differ."""
        kept = [at for at in range(len(self.pairs)) if at not in positions]
        self.left_out += len(self.pairs) - len(kept)
        self.wrong_masks = [new for new, at in enumerate(kept) if at in self.wrong_masks]
        for name in ("pairs", "score_errors", "box_errors", "mask_ious"):
            setattr(self, name, [getattr(self, name)[at] for at in kept])

    @property
    def matched(self) -> int:
        return len(self.pairs) - len(self.wrong_masks)

    @property
    def unmatched(self) -> int:
        """A detection that moved is both missing and extra, and counts once."""
        return max(len(self.missing), len(self.extra)) + len(self.wrong_masks)


def box_iou(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.float64]:
    """One box [4] against many [n, 4]."""
    shared = np.prod((np.minimum(a[2:], b[:, 2:]) - np.maximum(a[:2], b[:, :2])).clip(0), 1)
    return shared / np.maximum(np.prod(a[2:] - a[:2]) + np.prod(b[:, 2:] - b[:, :2], 1) - shared, 1e-12)


def mask_iou(a: Detections, i: int, b: Detections, j: int) -> float:
    """1 for two empty masks, and for a model that has none."""
    if not a.has_masks:
        return 1.0
    low = np.maximum(a.windows[i, :2], b.windows[j, :2])
    high = np.maximum(np.minimum(a.windows[i, 2:], b.windows[j, 2:]), low)

    def common(found: Detections, at: int) -> NDArray[np.bool_]:
        (x1, y1), (x2, y2) = low - found.windows[at, :2], high - found.windows[at, :2]
        return found.crops[at][y1:y2, x1:x2]

    shared = np.count_nonzero(common(a, i) & common(b, j))
    union = np.count_nonzero(a.crops[i]) + np.count_nonzero(b.crops[j]) - shared
    return float(shared / union) if union else 1.0


def _keypoint_errors(a: Detections, i: int, b: Detections, j: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each keypoint, how far it moved, and how much its logit changed, as a share of it where that is less."""
    assert a.keypoints is not None and b.keypoints is not None
    error = np.abs(a.keypoints[i] - b.keypoints[j])
    return error[:, :2].max(1), error[:, 2] / np.maximum(np.abs(a.keypoints[i, :, 2]), 1)


def _agreement(a: Detections, i: int, b: Detections, j: int, reach: float, tolerance: Tolerance) -> float:
    """The masks' IoU, or the share of keypoints that are within `reach` pixels and have the same logit."""
    if a.keypoints is None:
        return mask_iou(a, i, b, j)
    moved, changed = _keypoint_errors(a, i, b, j)
    return float(np.mean((moved <= reach) & (changed <= tolerance.score)))


def _on_a_threshold(a: Detections, b: Detections, i: int, j: int) -> bool:
    """Whether rounding alone can explain why two masks or sets of keypoints differ."""
    if a.keypoints is not None:  # A heatmap can have two pixels of the same height, but not for many keypoints at once.
        moved, changed = _keypoint_errors(a, i, b, j)
        return bool(changed.max() < 1e-4 and (moved > 1e-2).sum() <= len(moved) / 8)
    # Vertices are truncated to whole pixels, so one may lie on a pixel's edge.
    return a.polygons is not None and b.polygons is not None and np.abs(a.polygons[i] - b.polygons[j]).max() < 1e-2


def compare(expected: Detections, actual: Detections, settings: Postprocess, tolerance: Tolerance) -> Comparison:
    score_error = np.abs(expected.scores[:, None] - actual.scores)
    box_error = np.abs(expected.boxes[:, None] - actual.boxes).max(2)
    longer = (expected.boxes[:, 2:] - expected.boxes[:, :2]).max(1)
    reach = np.maximum(tolerance.box_pixels, tolerance.box_share * longer)
    close = (expected.labels[:, None] == actual.labels) & (score_error <= tolerance.score)
    distance = box_error
    if form_of(settings).boxes_from_masks:  # One stray pixel moves such a box anywhere, so the masks decide.
        distance, box_error = np.ones_like(box_error), np.zeros_like(box_error)
        distance[close] = [1 - mask_iou(expected, i, actual, j) for i, j in np.argwhere(close)]
        close &= distance < 0.5
    else:
        close &= box_error <= reach[:, None]
    partners: dict[int, int] = {}
    for i, j in sorted(np.argwhere(close).tolist(), key=lambda pair: distance[*pair]):
        if i not in partners and j not in partners.values():
            partners[i] = j
    pairs = sorted(partners.items())
    ious = [_agreement(expected, i, actual, j, reach[i], tolerance) for i, j in pairs]

    sides = expected, actual
    alone = [(0, i) for i in range(len(expected)) if i not in partners]
    alone += [(1, j) for j in range(len(actual)) if j not in partners.values()]
    left_out: set[tuple[int, int]] = set()
    for side, at in sorted(alone, key=lambda item: -sides[item[0]].scores[item[1]]):
        found, other = sides[side], sides[1 - side]
        cut_off = other.scores.min() if len(other) == settings.max_detections else settings.score_threshold
        better = (other.labels == found.labels[at]) & (other.scores >= found.scores[at] - tolerance.score)
        (rivals,) = (better & (settings.iou_threshold is not None)).nonzero()
        excess = box_iou(found.boxes[at], other.boxes[rivals]) - (settings.iou_threshold or 0)
        if (
            found.scores[at] <= cut_off + tolerance.score
            or (np.abs(excess) <= tolerance.nms_iou).any()
            # A detection that is left out suppresses others on the one side that has it.
            or any((1 - side, rival) in left_out for rival in rivals[excess > 0].tolist())
        ):
            left_out.add((side, at))
    missing, extra = ([at for of, at in alone if of == side and (of, at) not in left_out] for side in (0, 1))
    comparison = Comparison(
        pairs=pairs,
        score_errors=[float(score_error[pair]) for pair in pairs],
        box_errors=[float(box_error[pair]) for pair in pairs],
        mask_ious=ious,
        missing=missing,
        extra=extra,
        wrong_masks=[at for at, iou in enumerate(ious) if iou < tolerance.mask_iou],
        left_out=len(left_out),
    )
    comparison.leave_out([at for at in comparison.wrong_masks if _on_a_threshold(expected, actual, *pairs[at])])
    return comparison


def compare_with_source(
    expected: Detections,
    actual: Detections,
    near_misses: Iterable[Detections],
    settings: Postprocess,
    tolerance: Tolerance,
) -> Comparison:
    """As `compare`, but some thresholds apply to values that results do not show, such as a mask's probabilities.

    `near_misses` are the source's results with those moved by the tolerance. What that changes is on a threshold.
    They are costly, and are drawn only after a difference where the tolerance allows none.
    """
    comparison = compare(expected, actual, settings, tolerance)
    for moved in near_misses if comparison.unmatched and not tolerance.unmatched_share else ():
        stable = {i for i, _ in compare(expected, moved, settings, tolerance).pairs}
        explained = compare(moved, actual, settings, tolerance)
        possible = {j for at, (_, j) in enumerate(explained.pairs) if at not in explained.wrong_masks}
        missing, extra = (
            [i for i in comparison.missing if i in stable],
            [j for j in comparison.extra if j not in possible],
        )
        comparison.left_out += len(comparison.missing) - len(missing) + len(comparison.extra) - len(extra)
        comparison.missing, comparison.extra = missing, extra
        comparison.leave_out([at for at in comparison.wrong_masks if comparison.pairs[at][1] in possible])
    return comparison
