"""Compare two traces of one image, to find the first stage at which they part."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploycc.evaluate.match import Comparison, Tolerance

Trace = Mapping[str, NDArray[Any]]


def relative_error(expected: NDArray[Any], actual: NDArray[Any]) -> float:
    """The largest difference, as a share of the largest expected value. Infinite if they cannot be compared."""
    if expected.shape != actual.shape or not np.isfinite(actual).all():
        return np.inf
    return float(np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-12))


def dense_stages_agree(expected: Trace, actual: Trace) -> bool:
    return all(relative_error(value, actual[name]) <= 1e-3 for name, value in expected.items())


def _lost_boxes(expected: NDArray[Any], actual: NDArray[Any], tolerance: Tolerance) -> int:
    """How many of the boxes [1, n, 4] have no counterpart among the padded `actual`, in whatever order."""
    sides = (expected[0, :, 2:] - expected[0, :, :2]).max(1)
    distance = np.abs(expected[0, :, None] - actual[0]).max(2).min(1)
    return int((~(distance <= np.maximum(tolerance.box_pixels, tolerance.box_share * sides))).sum())


def first_divergence(
    expected: Trace, actual: Trace, titles: Mapping[str, str], comparison: Comparison, tolerance: Tolerance
) -> tuple[str, str]:
    """The first stage that differs, and how. `expected` is in the order in which the source computed it."""
    unseen = not expected.keys() <= actual.keys()
    for name, value in expected.items():
        title = titles[name.partition("/")[0]]
        if name not in actual:
            continue
        if name == "proposals":
            if (lost := _lost_boxes(value, actual[name], tolerance)) > tolerance.unmatched_share * value.shape[1]:
                return title, f"{lost} of {value.shape[1]} proposals differ"
        elif name == "boxes":
            if comparison.missing or comparison.extra:
                detail = f"{len(comparison.missing)} detections are missing and {len(comparison.extra)} are extra"
                return f"{title}, or an earlier stage" if unseen else title, detail
        elif name == "masks":
            pairs = [comparison.pairs[at] for at in comparison.wrong_masks]
            error = max((relative_error(value[0, i], actual[name][0, j]) for i, j in pairs), default=0)
            if error > tolerance.stage_error:
                return title, f"mask probabilities differ by up to {error:.2g}"
        elif (error := relative_error(value, actual[name])) > tolerance.stage_error:
            return title, f"{name} differs by {error:.2g} of its largest value"
    least = min(comparison.mask_ious, default=1)
    if "keypoints" in actual:
        return "keypoint head", f"as few as {least:.0%} of a detection's keypoints agree"
    return "mask pasting", f"the least mask IoU is {least:.3f}"
