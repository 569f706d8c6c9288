"""What a form declares."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deploycc.bundle.manifest import Postprocess, Size
from deploycc.plans.builder import Spec


class Placed(NamedTuple):
    """n detections in the original image."""

    boxes: NDArray[np.float32]
    windows: NDArray[np.int32] | None = None
    crops: Sequence[NDArray[np.bool_]] | None = None
    points: NDArray[np.float32] | None = None  # With masks, their polygons. Without, keypoints.


class Form(ABC):
    name: ClassVar[str]
    output: ClassVar[str | None]  # The model's output beside count, boxes, scores and labels.
    has_masks: ClassVar[bool] = True
    boxes_from_masks: ClassVar[bool] = False  # Whether the source has no boxes, so that a box is its mask's bounds.

    def __init__(self, settings: Postprocess) -> None:
        self.settings = settings

    @abstractmethod
    def spec(self, canvas: Size | None = None) -> Spec:
        """One image's part of `output`. Without a canvas, dimensions that depend on it are None."""

    @abstractmethod
    def place(self, boxes: NDArray[np.float32], shapes: NDArray[Any], size: Size, source: Size) -> Placed:
        """On the host. The n real `boxes` and one image's `output` are in an image resized from `source` to `size`."""


def scale_back(size: Size, source: Size) -> NDArray[np.float32]:
    """The factors for x and y."""
    return np.divide(source[::-1], size[::-1], dtype=np.float32)


class Boxes(Form):
    name, output, has_masks = "boxes", None, False

    def spec(self, canvas: Size | None = None) -> Spec:
        return Spec("float32", (0,))

    def place(self, boxes: NDArray[np.float32], shapes: NDArray[Any], size: Size, source: Size) -> Placed:
        return Placed(boxes * np.tile(scale_back(size, source), 2))


class Keypoints(Form):
    name, output, has_masks = "keypoints", "keypoints", False

    def spec(self, canvas: Size | None = None) -> Spec:
        return Spec("float32", (self.settings.max_detections, self.settings.keypoints, 3))

    def place(self, boxes: NDArray[np.float32], shapes: NDArray[Any], size: Size, source: Size) -> Placed:
        scale = scale_back(size, source)
        return Placed(boxes * np.tile(scale, 2), points=shapes[: len(boxes)] * np.append(scale, np.float32(1)))
