"""MaX-DeepLab's losses: the PQ-style loss over a Hungarian matching, and the paper's three auxiliary ones.

K counts slots, N true segments, padded with empty ones, and P pixels.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

_POSITIVE = 0.75  # The weight of matched slots, and 1 minus that of the others.
_TEMPERATURE = 0.3


def best_assignment(gains: NDArray[np.floating]) -> NDArray[np.intp]:
    """For [rows, columns] with rows <= columns: a different column for each row, such that the sum is largest.

    The Hungarian method. Each row in turn joins by the cheapest augmenting path, which prices keep non-negative.
    """
    rows, columns = gains.shape
    row_price, column_price = np.zeros(rows), np.zeros(columns)
    holder, held = np.full(columns, -1), np.full(rows, -1)
    for start in range(rows):
        distance, via, seen = np.full(columns, np.inf), np.zeros(columns, np.intp), np.zeros(columns, np.bool_)
        row, reached = start, 0.0
        while row >= 0:
            through = reached - gains[row] - row_price[row] - column_price
            shorter = ~seen & (through < distance)
            distance[shorter], via[shorter] = through[shorter], row
            column = np.where(seen, np.inf, distance).argmin()
            seen[column], reached, row = True, distance[column], holder[column]
        taken = seen & (holder >= 0)
        row_price[start] += reached
        row_price[holder[taken]] += reached - distance[taken]
        column_price[seen] -= reached - distance[seen]
        while column >= 0:
            holder[column] = row = via[column]
            held[row], column = column, held[row]
    return held


def _pixel_weights(masks: Tensor) -> Tensor:
    """masks [B, N, P] -> the same, weighted to sum to 1 in all. A segment counts by the root of its area.

    The paper weighs pixels equally. Here the background would then drown the small objects.
    """
    weights = masks / masks.sum(2, keepdim=True).clamp_min(1).sqrt()
    return weights / weights.sum()


def pq_style(class_logits: Tensor, mask_logits: Tensor, classes: Tensor, masks: Tensor) -> dict[str, Tensor]:
    """class_logits [B, K, C + 1], mask_logits [B, K, P], and the true classes [B, N] and masks [B, N, P] of 0 or 1.

    A slot and a segment are as similar as the slot's probability of the class times the Dice coefficient of their
    masks. Each factor of a matched pair is trained with the other as its fixed weight.
    """
    log_classes, log_masks = class_logits.log_softmax(2), mask_logits.log_softmax(1)
    predicted, areas = log_masks.exp(), masks.sum(2)
    dice = 2 * (masks @ predicted.mT) / (areas[:, :, None] + predicted.sum(2)[:, None] + 1e-5)  # [B, N, K]
    log_class = log_classes.mT.gather(1, classes[:, :, None].expand_as(dice))

    matched = np.zeros(dice.shape, np.float32)
    similarity = (log_class.exp() * dice).detach().numpy()
    for image, real in enumerate((areas > 0).numpy()):
        matched[image, real.nonzero()[0], best_assignment(similarity[image, real])] = 1
    pairs = torch.from_numpy(matched)
    segments = pairs.sum()
    return {
        "dice": _POSITIVE * (pairs * log_class.detach().exp() * (1 - dice)).sum() / segments,
        "class": -_POSITIVE * (pairs * dice.detach() * log_class).sum() / segments,
        "void": -(1 - _POSITIVE) * ((1 - pairs.sum(1)) * log_classes[:, :, -1]).sum() / segments,
        "mask_id": -(pairs * (_pixel_weights(masks) @ log_masks.mT)).sum(),
    }


def instance_discrimination(embeddings: Tensor, masks: Tensor) -> Tensor:
    """Each of the unit embeddings [B, P, D] should be nearest to the mean of its own segment in masks [B, N, P]."""
    logits = functional.normalize(masks @ embeddings, dim=2) @ embeddings.mT / _TEMPERATURE
    logits = logits.masked_fill(masks.sum(2, keepdim=True) == 0, -1e4)
    return -(_pixel_weights(masks) * logits.log_softmax(1)).sum()


def semantic(logits: Tensor, classes: Tensor, masks: Tensor) -> Tensor:
    """Cross-entropy of each pixel's class logits [B, C, P]."""
    by_segment = _pixel_weights(masks) @ logits.log_softmax(1).mT
    return -by_segment.gather(2, classes[:, :, None]).sum()


def pooled_class(logits: Tensor, classes: Tensor, masks: Tensor) -> Tensor:
    """Cross-entropy of each segment's mean of the class logits [B, C, P]: classification, with the outline given."""
    areas = masks.sum(2)
    means = masks @ logits.mT / areas[:, :, None].clamp_min(1)
    return functional.cross_entropy(means[areas > 0], classes[areas > 0])
