"""PolarMask's outlines. A mask is OpenCV's filled polygon on the vertices truncated to whole pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploycc.bundle.manifest import Size
from deploycc.forms.base import Form, Placed, scale_back
from deploycc.plans.builder import Spec


class _Filled(Sequence[NDArray[np.bool_]]):
    """Crops that are filled only when they are asked for."""

    def __init__(self, vertices: NDArray[np.int32]) -> None:
        self._vertices = vertices  # [n, rays, 2], each within its own window

    def __len__(self) -> int:
        return len(self._vertices)

    def __getitem__(self, at: Any) -> Any:
        import cv2

        if isinstance(at, slice):
            return _Filled(self._vertices[at])
        crop = np.zeros(self._vertices[at].max(0)[::-1] + 1, np.uint8)
        return cv2.fillPoly(crop, [self._vertices[at]], [1]).view(np.bool_)


class Polygons(Form):
    name, output = "polygons", "polygons"

    def spec(self, canvas: Size | None = None) -> Spec:
        return Spec("float32", (self.settings.max_detections, self.settings.rays, 2))

    def place(self, boxes: NDArray[np.float32], shapes: NDArray[Any], size: Size, source: Size) -> Placed:
        # PolarMask divides by the resized size over the original, which truncates differently from multiplying.
        polygons = shapes[: len(boxes)] / scale_back(source, size)
        vertices = np.nan_to_num(polygons).clip(0, np.array(source[::-1]) - 1).astype(np.int32)
        starts = vertices.min(1)
        windows = np.concatenate([starts, vertices.max(1) + 1], 1)
        boxes = boxes * np.tile(scale_back(size, source), 2)
        return Placed(boxes, windows, _Filled(vertices - starts[:, None]), polygons)
