"""What a model found in one image."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from deploycc.errors import InputError
from deploycc.forms.base import Placed
from deploycc.forms.maps import trim


@dataclass(eq=False)
class Detections:
    """N detections, best first, in pixels of the original image.

    A mask is held as a crop, the part inside its window. `masks` makes the full-size ones on first use. A model that
    finds no masks has no windows and no crops.
    """

    boxes: NDArray[np.float32]  # [N, 4]: x1, y1, x2, y2
    scores: NDArray[np.float32]  # [N]
    labels: NDArray[np.integer[Any]]  # [N]: the source model's own
    windows: NDArray[np.int32] = field(repr=False)  # [N, 4]: x1, y1, x2, y2, ends excluded
    crops: Sequence[NDArray[np.bool_]] = field(repr=False)
    image_size: tuple[int, int]  # Height, width.
    polygons: NDArray[np.float32] | None = field(default=None, repr=False)  # [N, vertices, 2]: x, y
    keypoints: NDArray[np.float32] | None = field(default=None, repr=False)  # [N, keypoints, 3]: x, y, logit
    has_masks: bool = field(default=True, repr=False)
    panoptic: bool = field(default=False, repr=False)  # Whether the masks are segments, which never overlap.

    def __len__(self) -> int:
        return len(self.scores)

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """[N, H, W], or None from a model that finds no masks."""
        if not self.has_masks:
            return None
        masks = np.zeros((len(self), *self.image_size), np.bool_)
        for mask, (x1, y1, x2, y2), crop in zip(masks, self.windows.tolist(), self.crops, strict=True):
            mask[y1:y2, x1:x2] = crop
        return masks

    @cached_property
    def segments(self) -> NDArray[np.int32]:
        """[H, W]: i + 1 on the pixels of detection i, and 0 for void."""
        if not self.panoptic:
            raise InputError("Only a panoptic model gives `segments`. Use `masks`.")
        segments = np.zeros(self.image_size, np.int32)
        for number, ((x1, y1, x2, y2), crop) in enumerate(zip(self.windows.tolist(), self.crops, strict=True), 1):
            np.copyto(segments[y1:y2, x1:x2], number, where=crop)
        return segments

    @classmethod
    def from_placed(
        cls,
        placed: Placed,
        scores: NDArray[Any],
        labels: NDArray[Any],
        size: tuple[int, int],
        *,
        panoptic: bool = False,
    ) -> Self:
        """`scores` and `labels` may be padded. A segment that lay wholly in the canvas's padding is dropped."""
        boxes, windows, crops, points = placed
        scores, labels = scores[: len(boxes)].copy(), labels[: len(boxes)].copy()
        if windows is None or crops is None:
            return cls(boxes, scores, labels, np.zeros((0, 4), np.int32), (), size, keypoints=points, has_masks=False)
        if panoptic:
            kept = np.flatnonzero(windows[:, 2]).tolist()
            return cls(
                boxes[kept], scores[kept], labels[kept], windows[kept], [crops[i] for i in kept], size, panoptic=True
            )
        return cls(boxes, scores, labels, windows, crops, size, points)

    @classmethod
    def from_masks(
        cls,
        boxes: NDArray[Any] | None,
        scores: NDArray[Any],
        labels: NDArray[Any],
        masks: NDArray[np.bool_],
        *,
        polygons: NDArray[np.float32] | None = None,
        panoptic: bool = False,
    ) -> Self:
        """With no `boxes`, each is its mask's bounds."""
        trimmed = [*map(trim, masks)]
        windows = np.array([window for window, _ in trimmed], np.int32).reshape(-1, 4)
        placed = Placed(
            windows.astype(np.float32) if boxes is None else boxes, windows, [c for _, c in trimmed], polygons
        )
        return cls.from_placed(placed, scores, labels, (masks.shape[1], masks.shape[2]), panoptic=panoptic)
