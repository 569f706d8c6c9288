"""A small mask in each box, pasted as torchvision does.

The M x M mask gets a ring of zeros, and the box grows by (M + 2) / M and is truncated to whole pixels. The
mask is resized bilinearly to that, and the part inside the image is its window.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploycc.bundle.manifest import Size
from deploycc.forms.base import Form, Placed, scale_back
from deploycc.ops.resize_pad import bilinear_taps, blend
from deploycc.plans.builder import Spec


class BoxMasks(Form):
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
            ringed = np.zeros((m + 2, m + 2), np.float32)
            ringed[1:-1, 1:-1] = mask
            crops.append(blend(blend(ringed, across, 1), down, 0) > self.settings.mask_threshold)
        return Placed(boxes, windows, crops)
