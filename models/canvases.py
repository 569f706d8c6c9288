"""Training batches of scenes, padded as inference pads them."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deploycc.builtin.tiny import PREPROCESS
from models import recipe, scenes


class Kind(NamedTuple):
    """Of a batch."""

    size: tuple[int, int]  # Height and width, which are swapped at random.
    scenes: int
    objects: int  # The usual number in a scene.
    pool: int  # How many scenes are ever drawn. They are mirrored and recoloured, which is cheaper than drawing more.


# SOLO's grid and coordinates are relative to the padded canvas, and GroupNorm's statistics span it, so heads learn on
# the canvases of inference. Crowded scenes make up for the cost of the area.
_FULL = [
    Kind(PREPROCESS.resized(shape), 2, 12, pool)
    for shape, pool in (((3, 4), 1000), ((9, 16), 350), ((2, 3), 350), ((1, 1), 350))
]
_SMALL = (Kind((96, 96), 10, 5, 3000), Kind((128, 128), 6, 7, 2000), Kind((160, 160), 4, 9, 1000))


class Objects(NamedTuple):
    """Those of one image. Pixel (i, j) spans [j, j + 1] x [i, i + 1]."""

    labels: Tensor  # [N], from 0
    masks: Tensor  # [N, H, W] bool, on the canvas
    boxes: Tensor  # [N, 4]: x0, y0, x1, y1
    centres: Tensor  # [N, 2]: x, y of the centre of mass


class Batch(NamedTuple):
    images: Tensor  # [B, 3, H, W], RGB in 0..255
    image_sizes: Tensor  # [B, 2]: the height and width without padding
    objects: list[Objects]


def measure(labels: NDArray[np.int64], masks: scenes.Mask) -> Objects:
    """No mask may be empty."""
    lows, highs, centres = [], [], []
    for axis in (1, 2):
        counts = masks.view(np.uint8).sum(axis, dtype=np.uint16)  # [N, W], then [N, H]
        side, present = counts.shape[1], counts > 0
        lows.append(present.argmax(1))
        highs.append(side - present[:, ::-1].argmax(1))
        centres.append(counts @ (np.arange(side) + 0.5) / counts.sum(1))
    boxes, points = (torch.from_numpy(np.stack(parts, 1)).float() for parts in (lows + highs, centres))
    return Objects(torch.from_numpy(labels), torch.from_numpy(masks), boxes, points)


@cache
def _drawn(kind: Kind, index: int) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """A scene as four planes [4, h, w], red, green, blue and 1 + the number of the object there; and its labels."""
    height, width = kind.size
    objects = (0, 1, 3)[index // 10 % 3] if index % 10 == 9 else kind.objects - 4 + index % 10
    scene = scenes.generate((recipe.TRAIN, height, width, index), width, height, objects=objects)
    planes = np.zeros((4, height, width), np.uint8)
    planes[:3] = scene.image.transpose(2, 0, 1)
    for number, mask in enumerate(scene.masks, 1):
        planes[3][mask] = number
    return planes, scene.labels - 1


def _batch(kind: Kind, step: int) -> Batch:
    rng = np.random.default_rng((recipe.TRAIN, step))
    upright = rng.random() < 0.3
    height, width = kind.size[::-1] if upright else kind.size
    canvases = np.zeros((kind.scenes, 4, *PREPROCESS.canvas((height, width))), np.uint8)
    objects = []
    for canvas in canvases:
        planes, labels = _drawn(kind, int(rng.integers(kind.pool)))
        planes = np.flip(planes[[*rng.permutation(3), 3]], tuple(axis for axis in (1, 2) if rng.random() < 0.5))
        canvas[:, :height, :width] = planes.transpose(0, 2, 1) if upright else planes
        objects.append(measure(labels, canvas[3] == np.arange(1, len(labels) + 1, dtype=np.uint8)[:, None, None]))
    images = torch.from_numpy(canvases[:, :3]).to(torch.float32, memory_format=torch.channels_last)
    return Batch(images, torch.tensor([[height, width]] * kind.scenes), objects)


def full(step: int) -> Batch:
    """On a canvas of inference; every other time, that of a 4:3 picture."""
    return _batch(_FULL[(0, 1, 0, 2, 0, 3)[step % 6]], step)


def small(step: int) -> Batch:
    """With more objects for the same area, for a trunk alone."""
    return _batch(_SMALL[step % len(_SMALL)], step)
