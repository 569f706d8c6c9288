"""Masks that the model gives over its whole canvas. A result's box and window are both its mask's exact bounds."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploycc.bundle.manifest import Size
from deploycc.forms.base import Form, Placed, scale_back
from deploycc.ops.resize_pad import bands, bilinear_taps, corner_positions
from deploycc.plans.builder import Spec

Cut = Callable[[int, slice, slice], NDArray[np.bool_]]


def trim(crop: NDArray[np.bool_], left: int = 0, top: int = 0) -> tuple[tuple[int, ...], NDArray[np.bool_]]:
    """The least window that holds a crop's pixels, and the crop in that. With none, the window is all zeros."""
    rows, columns = np.flatnonzero(crop.any(1)), np.flatnonzero(crop.any(0))
    if not len(rows):
        return (0, 0, 0, 0), np.zeros((0, 0), np.bool_)
    x1, y1, x2, y2 = columns[0], rows[0], columns[-1] + 1, rows[-1] + 1
    return (left + x1, top + y1, left + x2, top + y2), crop[y1:y2, x1:x2].copy()


def _weighted(values: NDArray[Any], cells: NDArray[np.intp], weights: NDArray[Any], axis: int) -> NDArray[np.float32]:
    total = values.take(cells[0], axis) * weights[0]
    for at, weight in zip(cells[1:], weights[1:], strict=True):
        total += values.take(at, axis) * weight
    return total


class _Maps(Form):
    boxes_from_masks = True

    @property
    def stride(self) -> int:
        return self.settings.mask_stride or 1

    @abstractmethod
    def _cutter(self, shapes: NDArray[Any], size: Size, source: Size) -> Cut:
        """A function that gives some rows and columns of a detection's mask in the original image."""

    def place(self, boxes: NDArray[np.float32], shapes: NDArray[Any], size: Size, source: Size) -> Placed:
        # Resizing spreads a mask past the model's box by less than this margin, so only that much is searched.
        margin, scale = self.stride + 2, scale_back(size, source)
        starts = ((boxes[:, :2] - margin) * scale - 1).astype(np.int32).clip(0, source[::-1])
        stops = ((boxes[:, 2:] + margin) * scale + 2).astype(np.int32).clip(starts, source[::-1])
        cut, windows, crops = self._cutter(shapes, size, source), np.zeros((len(boxes), 4), np.int32), []
        for at, ((x1, y1), (x2, y2)) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
            searched = cut(at, slice(y1, y2), slice(x1, x2)) if x2 > x1 and y2 > y1 else np.zeros((0, 0), np.bool_)
            windows[at], crop = trim(searched, x1, y1)
            crops.append(crop)
        return Placed(windows.astype(np.float32), windows, crops)


class MapMasks(_Maps):
    """SOLO's: soft masks are enlarged to the canvas, cut to the image, and resized again. Both steps are bilinear."""

    name, output = "map_masks", "masks"

    def spec(self, canvas: Size | None = None) -> Spec:
        sides = [side // self.stride for side in canvas] if canvas else [None, None]
        return Spec("float32", (self.settings.max_detections, *sides))

    def _taps(self, cells: int, size: int, source: int) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """Both steps along an axis reach three consecutive cells at most. Those and their weights, [3, source]."""
        pixels = np.arange(source)
        near, far, weight = bilinear_taps(pixels, size, source)
        low, high, share = bilinear_taps(np.arange(size), cells, cells * self.stride)
        weights = np.zeros((3, source), np.float32)
        for at, part in ((near, 1 - weight), (far, weight)):
            weights[low[at] - low[near], pixels] += part * (1 - share[at])
            weights[high[at] - low[near], pixels] += part * share[at]
        return np.minimum(low[near] + np.arange(3)[:, None], cells - 1), weights

    def _cutter(self, shapes: NDArray[Any], size: Size, source: Size) -> Cut:
        down, across = (self._taps(shapes.shape[1 + axis], size[axis], source[axis]) for axis in (0, 1))

        def cut(at: int, rows: slice, columns: slice) -> NDArray[np.bool_]:
            cells, weights = (part[:, rows] for part in down)
            top, crop = cells[0, 0], np.empty((cells.shape[1], columns.stop - columns.start), np.bool_)
            # Across first, while there are few rows.
            wide = _weighted(shapes[at, top : cells[-1, -1] + 1], across[0][:, columns], across[1][:, columns], 1)
            for band in bands(*crop.shape):
                values = _weighted(wide, cells[:, band] - top, weights[:, band, None], 0)
                np.greater(values, self.settings.mask_threshold, out=crop[band])
            return crop

        return cut


class Segments(_Maps):
    """MaX-DeepLab's: a map of row + 1, cut to the image and resized by nearest neighbour with the corners aligned."""

    name, output = "segments", "segments"

    def spec(self, canvas: Size | None = None) -> Spec:
        return Spec("int32", canvas or (None, None))

    def _cutter(self, shapes: NDArray[Any], size: Size, source: Size) -> Cut:
        rows, columns = (
            np.minimum((corner_positions(have, wanted).astype(np.float64) + 0.5).astype(np.intp), have - 1)
            for have, wanted in zip(size, source, strict=True)
        )
        whole = shapes.astype(np.uint16).take(columns, 1).take(rows, 0)
        return lambda at, down, across: whole[down, across] == at + 1
