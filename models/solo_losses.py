"""The targets and losses of the three SOLO variants: focal for the cells' classes, and Dice for their masks."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from deploycc.models.solo import MASK_STRIDE, Solo
from deploycc.models.towers import by_location
from models.canvases import Batch, Objects
from models.focal import NOTHING, focal_loss

# For each level, the least and greatest square root of a box's area. The first levels get most objects: they have the
# finer grids, and SOLO and Decoupled SOLO make a mask at its level's stride, which is 8, 8, 16, 32 or 32.
_RANGES = ((0, 64), (40, 144), (112, 256), (224, math.inf), (288, math.inf))
_CENTRE_REGION = 0.2  # Of a box's width and height.
_DICE_WEIGHT = 3


def assign(objects: Objects, grids: Sequence[int], ranges: Sequence[tuple[float, float]]) -> Tensor:
    """[cells]: the number of the object that each cell predicts, or `NOTHING`.

    An object takes the cells that its centre region touches, at most 3 x 3. The smaller object wins a dispute.
    """
    canvas = np.array(objects.masks.shape[:0:-1])  # Width, height.
    sides = (objects.boxes[:, 2:] - objects.boxes[:, :2]).numpy()
    scales = np.sqrt(sides.prod(1))
    spots = (objects.centres.numpy() + np.multiply.outer([-0.5, 0, 0.5], _CENTRE_REGION * sides)) / canvas
    levels = []
    for grid, (least, greatest) in zip(grids, ranges, strict=True):
        first, middle, last = (spots * grid).astype(int).clip(0, grid - 1)
        starts, stops = np.maximum(first, middle - 1), np.minimum(last, middle + 1) + 1
        owners = np.full((grid, grid), NOTHING)
        for at in np.argsort(-scales):
            if least <= scales[at] <= greatest:
                owners[starts[at, 1] : stops[at, 1], starts[at, 0] : stops[at, 0]] = at
        levels.append(owners.ravel())
    return torch.from_numpy(np.concatenate(levels))


def dice_loss(masks: Tensor, wanted: Tensor) -> Tensor:
    """Two of [n, h, w] -> [n]. With squares below the line, it is least where the two are equal, even if soft."""
    return 1 - 2 * (masks * wanted).sum((1, 2)) / ((masks * masks).sum((1, 2)) + wanted.square().sum((1, 2)) + 0.002)


def _coverage(masks: Tensor) -> Tensor:
    """[N, H, W] -> [N, H / 4, W / 4]: the share of each block that is inside, which places an edge within it."""
    return nn.functional.avg_pool2d(masks[:, None].float(), MASK_STRIDE)[:, 0]


def losses(model: Solo, batch: Batch) -> dict[str, Tensor]:
    levels, ingredients = model.dense(batch.images, batch.image_sizes)
    logits = torch.cat([by_location(level) for level in levels], 1)
    labels, dice = torch.full(logits.shape[:2], NOTHING), [torch.zeros(0)]
    for image, objects in enumerate(batch.objects):
        owners = assign(objects, model.settings.grids, _RANGES)
        (cells,) = torch.where(owners != NOTHING)
        if len(cells):
            labels[image, cells] = objects.labels[owners[cells]]
            masks = model.head.maker.make(ingredients, image, cells)
            dice.append(dice_loss(masks, _coverage(objects.masks)[owners[cells]]))
    each = torch.cat(dice)
    return {"focal": focal_loss(logits, labels), "dice": _DICE_WEIGHT * each.sum() / max(len(each), 1)}
