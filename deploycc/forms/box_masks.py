"""A small mask in each box. It is read bilinearly, with zeros around it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploycc.bundle.manifest import Size
from deploycc.forms.base import Form, Placed, scale_back
from deploycc.ops.resize_pad import Taps, bilinear_taps, blend, blend_above, taps_around
from deploycc.plans.builder import Spec


def _widened(mask: NDArray[np.float32], across: Taps) -> NDArray[np.float32]:
    """Taps along both axes count from a ring of zeros around the mask."""
    ringed = np.zeros((len(mask) + 2,) * 2, np.float32)
    ringed[1:-1, 1:-1] = mask
    return blend(ringed, across, 1)


class BoxMasks(Form):
    """torchvision's. The box grows by (M + 2) / M and is truncated, and the ringed M x M mask is resized to that."""

    name, output = "box_masks", "masks"

    def spec(self, canvas: Size | None = None) -> Spec:
        return Spec("float32", (self.settings.max_detections, self.settings.mask_size, self.settings.mask_size))

    def place(self, boxes: NDArray[np.float32], shapes: NDArray[Any], size: Size, source: Size) -> Placed:
        m, limits = shapes.shape[-1], np.array(source[::-1], np.int32)
        boxes = boxes * np.tile(scale_back(size, source), 2)
        centre = (boxes[:, 2:] + boxes[:, :2]) * np.float32(0.5)
        half = (boxes[:, 2:] - boxes[:, :2]) * np.float32(0.5) * np.float32((m + 2) / m)
        origins, ends = (centre - half).astype(np.int32), (centre + half).astype(np.int32) + 1
        starts = origins.clip(0, limits)
        windows = np.concatenate([starts, ends.clip(starts, limits)], 1)

        crops = []
        for mask, origin, end, window in zip(shapes, origins, ends, windows, strict=False):
            across, down = (
                bilinear_taps(np.arange(*window[axis::2]) - origin[axis], m + 2, max(end[axis] - origin[axis], 1))
                for axis in (0, 1)
            )
            crops.append(blend_above(_widened(mask, across), down, self.settings.mask_threshold))
        return Placed(boxes, windows, crops)


class SampledMasks(BoxMasks):
    """Detectron2's and MMDetection's. The mask spans the exact box, and is read at each pixel's centre."""

    name = "sampled_masks"

    def place(self, boxes: NDArray[np.float32], shapes: NDArray[Any], size: Size, source: Size) -> Placed:
        m, boxes = shapes.shape[-1], boxes * np.tile(scale_back(size, source), 2)
        starts = (np.floor(boxes[:, :2]) - 1).clip(0, source[::-1])
        windows = np.concatenate([starts, (np.ceil(boxes[:, 2:]) + 1).clip(starts, source[::-1])], 1).astype(np.int32)

        def taps(at: NDArray[np.float32], low: float, high: float) -> Taps:
            with np.errstate(divide="ignore", invalid="ignore"):
                share = (at + 0.5 - low) / (high - low)
            # MMDetection keeps boxes with no width, and reads the middle of their masks.
            return taps_around((np.nan_to_num(share, nan=-1, posinf=0.5, neginf=0.5) * m + 0.5).clip(0, m + 1), m + 2)

        crops = []
        for mask, box, window in zip(shapes, boxes, windows, strict=False):
            across, down = (taps(np.arange(*window[axis::2], dtype=np.float32), *box[axis::2]) for axis in (0, 1))
            crops.append(blend_above(_widened(mask, across), down, self.settings.mask_threshold, np.greater_equal))
        return Placed(boxes, windows, crops)
