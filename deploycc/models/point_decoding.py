"""Detections from heads that predict at every location: FCOS and PolarMask.

Each level's best candidates are chosen first, so boxes are decoded for a few thousand rows and not for all P
locations. The three lineages of FCOS differ only in details, which `PointDecoding.style` selects:

              candidates of a level       score                    clipped to     NMS
legacy        k locations                 class x centerness       size - 1       in the original image, sides + 1
mmdetection   k (location, class) pairs   class x centerness       size           empty boxes are dropped first
torchvision   k (location, class) pairs   its square root          size           up to 1000 boxes shifted by class
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from deploycc.models.towers import by_location
from deploycc.ops import ClassNms, LevelTopK
from deploycc.ops.suppression import TORCHVISION_SHIFT_LIMIT
from deploycc.record import Record


class LevelOutputs(NamedTuple):
    classes: Tensor  # [B, classes, h, w] logits
    centerness: Tensor  # [B, 1, h, w] logits
    sides: Tensor  # [B, 4, h, w]: the distances to the left, top, right and bottom, in pixels
    rays: Tensor | None = None  # [B, rays, h, w]: their lengths, in pixels


def ray_directions(rays: int, device: torch.device | None = None) -> Tensor:
    """[rays, 2] unit vectors as x, y. Ray 0 points down the image, and a quarter of the way round points right."""
    angles = torch.arange(rays, device=device) * (360 / rays) / 180 * math.pi
    return torch.stack([angles.sin(), angles.cos()], 1)


def _rows(table: Tensor, index: Tensor) -> Tensor:
    """table [B, P, n] and index [B, R] -> [B, R, n]."""
    return table.gather(1, index[..., None].expand(-1, -1, table.shape[2])).float()


class PointDecoding(Record):
    style: Literal["legacy", "mmdetection", "torchvision"]
    strides: tuple[PositiveInt, ...] = (8, 16, 32, 64, 128)  # torchvision works them out from the canvas.
    top_k: int = Field(default=1000, ge=1)  # For each level.
    score_threshold: float = Field(default=0.05, ge=0, le=1)  # On the class alone, except in torchvision.
    iou_threshold: float = Field(default=0.5, ge=0, le=1)
    max_detections: int = Field(default=100, ge=1, le=4096)
    min_score: float = Field(default=0, ge=0)  # A second threshold, on the whole score.
    centerness_bonus: float = 0  # PolarMask adds 0.5, so its scores can pass 1.
    polygon_bounds: bool = False  # Whether a box is its polygon's bounds and not the box branch's.

    def points(self, canvas: Tensor, levels: Sequence[LevelOutputs]) -> Tensor:
        """[P, 2]: x, y of every location, level by level."""
        parts = []
        for level, stride in zip(levels, self.strides, strict=True):
            height, width = level.classes.shape[2:]
            y, x = (torch.arange(side, device=canvas.device) for side in (height, width))
            if self.style == "torchvision":
                y, x = y * (canvas.shape[2] // height), x * (canvas.shape[3] // width)
            else:
                y, x = y * stride + stride // 2, x * stride + stride // 2
            parts.append(torch.stack([x.expand(height, width), y[:, None].expand(height, width)], 2).flatten(0, 1))
        return torch.cat(parts).float()

    def _candidates(self, levels: Sequence[LevelOutputs]) -> tuple[Tensor, Tensor, Tensor | None]:
        """Locations [B, R], their scores [B, R, classes] with 0 for no candidate, and a pair's label [B, R]."""
        classes = [by_location(level.classes.float().sigmoid()) for level in levels]
        centerness = [by_location(level.centerness.float().sigmoid()) for level in levels]
        top_k, count = LevelTopK(k=self.top_k), levels[0].classes.shape[1]
        if self.style == "legacy":
            best, index = top_k(*(a.amax(2) * b[..., 0] for a, b in zip(classes, centerness, strict=True)))
            where = index.long()
            scores = _rows(torch.cat(classes, 1), where)
            factor = _rows(torch.cat(centerness, 1), where) + self.centerness_bonus
            return (
                where,
                torch.where((scores > self.score_threshold) & (best >= 0)[..., None], scores * factor, 0),
                None,
            )

        if self.style == "torchvision":
            classes = [(a * b).sqrt() for a, b in zip(classes, centerness, strict=True)]
        best, index = top_k(*(scores.flatten(1) for scores in classes))
        where = index.long() // count
        labels, scores = index.long() - where * count, torch.where(best > self.score_threshold, best, 0)
        if self.style == "mmdetection":
            scores = scores * _rows(torch.cat(centerness, 1), where)[..., 0]
        chosen = labels[..., None] == torch.arange(count, device=labels.device)
        return where, torch.where(chosen, scores[..., None], 0), labels

    def __call__(
        self, canvas: Tensor, levels: Sequence[LevelOutputs], image_sizes: Tensor, source_sizes: Tensor | None
    ) -> tuple[Tensor, ...]:
        """count, boxes, scores, labels and, with rays, polygons [B, K, rays, 2]; all in the resized image."""
        where, scores, labels = self._candidates(levels)
        points = self.points(canvas, levels)[where]
        size = torch.stack([image_sizes[:, 1], image_sizes[:, 0]], 1).float()[:, None]
        limit = size - 1 if self.style == "legacy" else size

        def clip(xy: Tensor) -> Tensor:
            return xy.clamp(min=0).minimum(limit if xy.ndim == 3 else limit[:, None])

        def polygons(rows: Tensor, centres: Tensor) -> Tensor:
            lengths = _rows(torch.cat([by_location(lv.rays) for lv in levels if lv.rays is not None], 1), rows)
            return clip(lengths[..., None] * ray_directions(lengths.shape[2], rows.device) + centres[:, :, None])

        if self.polygon_bounds:
            vertices = polygons(where, points)
            low, high = vertices.amin(2), vertices.amax(2)
        else:
            sides = _rows(torch.cat([by_location(level.sides) for level in levels], 1), where)
            low, high = clip(points - sides[..., :2]), clip(points + sides[..., 2:])
        compared = boxes = torch.cat([low, high], 2)
        if self.style == "legacy":
            assert source_sizes is not None
            scale = size / torch.stack([source_sizes[:, 1], source_sizes[:, 0]], 1).float()[:, None]
            compared = torch.cat([low / scale, high / scale + 1], 2)
        elif self.style == "mmdetection":
            scores = torch.where((high - low).amin(2, keepdim=True) > 0, scores, 0)
        else:
            assert labels is not None
            alive = scores.amax(2) > 0
            largest = torch.where(alive, high.amax(2), 0).amax(1, keepdim=True)
            shift = torch.where(alive.float().sum(1, keepdim=True) <= TORCHVISION_SHIFT_LIMIT, largest + 1, 0)
            compared = boxes + (labels * shift)[..., None]

        nms = ClassNms(iou_threshold=self.iou_threshold, max_detections=self.max_detections)
        count, rows, scores, labels = nms(
            compared, torch.where(scores > self.min_score, scores, 0) if self.min_score else scores
        )
        rows, real = rows.long(), (scores > 0)[..., None]
        results = [count, torch.where(real, _rows(boxes, rows), 0), scores, labels]
        if levels[0].rays is not None:
            results.append(torch.where(real[..., None], polygons(where.gather(1, rows), _rows(points, rows)), 0))
        return tuple(results)
