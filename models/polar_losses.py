"""PolarMask's targets and losses: focal for classes, Polar IoU for rays, polar centerness, and IoU for boxes."""

import math

import torch
from torch import Tensor, nn

from deploycc.models.fcos import Fcos
from deploycc.models.point_decoding import ray_directions
from deploycc.models.towers import by_location
from models.canvases import Batch, Objects
from models.focal import NOTHING, focal_loss

# For each level, the least and greatest distance from a point to the farthest side of its box.
_RANGES = ((0, 48), (48, 96), (96, 192), (192, 384), (384, math.inf))
_CENTRE_REGION = 1.5  # Strides from the centre of mass, along each axis.
_SAMPLES = 96  # Along a ray.
_SHORTEST = 0.5  # Pixels, for a ray that meets nothing.
# A polygon is filled together with its outline, which adds about half a pixel of a picture twice the canvas's size.
_OUTLINE = 0.25


def sides_to(points: Tensor, boxes: Tensor) -> Tensor:
    """[..., 2] and [..., 4] -> [..., 4]: the distances to the left, top, right and bottom."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1)


def assign(objects: Objects, points: Tensor, strides: Tensor, ranges: Tensor) -> Tensor:
    """points [P, 2], their strides [P] and ranges [P, 2] -> [P]: the number of each one's object, or `NOTHING`.

    A point is near its object's centre of mass and in its box, whose farthest side is in range. The smaller box wins.
    """
    if not len(objects.labels):
        return torch.full((len(points),), NOTHING)
    sides = sides_to(points[:, None], objects.boxes)
    farthest = sides.amax(2)
    near = (points[:, None] - objects.centres).abs().amax(2) < _CENTRE_REGION * strides[:, None]
    fits = near & (sides.amin(2) > 0) & (farthest >= ranges[:, :1]) & (farthest <= ranges[:, 1:])
    area, owners = torch.where(fits, (objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(1), torch.inf).min(1)
    return torch.where(area.isfinite(), owners, NOTHING)


def ray_lengths(objects: Objects, owners: Tensor, points: Tensor, rays: int) -> Tensor:
    """owners [n] and points [n, 2] -> [n, rays]: how far each ray goes until it last leaves the owner's mask."""
    sides = sides_to(points, objects.boxes[owners])
    step = sides[:, :2].maximum(sides[:, 2:]).norm(dim=1, keepdim=True) / _SAMPLES  # To the box's farthest corner.
    counts = torch.arange(1, _SAMPLES + 1)
    along = (step * (counts - 0.5))[:, None]
    masks = nn.functional.pad(objects.masks, (1, 1, 1, 1))  # Samples beyond the canvas land on this border.
    x, y = (
        (start[:, None, None] + 1 + direction[:, None] * along).clamp(0, side - 1).long()
        for start, direction, side in zip(points.T, ray_directions(rays).T, masks.shape[:0:-1], strict=True)
    )
    return (masks[owners[:, None, None], y, x] * counts).amax(2) * step


def polar_centerness(rays: Tensor) -> Tensor:
    """[n, rays] -> [n]."""
    return (rays.amin(1) / rays.amax(1)).sqrt()


def polar_iou_loss(rays: Tensor, wanted: Tensor) -> Tensor:
    """Two of [n, rays] -> [n]."""
    return (rays.maximum(wanted).sum(1) / rays.minimum(wanted).sum(1)).log()


def box_iou_loss(sides: Tensor, wanted: Tensor) -> Tensor:
    """Two of [n, 4], distances from the same points -> [n]: minus the logarithm of the boxes' IoU."""
    first, second, shared = ((each[:, :2] + each[:, 2:]).prod(1) for each in (sides, wanted, sides.minimum(wanted)))
    return ((first + second - shared) / shared).log()


def losses(model: Fcos, batch: Batch) -> dict[str, Tensor]:
    levels = model.dense(batch.images, batch.image_sizes)
    classes, centerness, sides, rays = (torch.cat([*map(by_location, maps)], 1) for maps in zip(*levels, strict=True))
    points = model.decoding.points(batch.images, levels)
    counts = torch.tensor([level.classes[0, 0].numel() for level in levels])
    strides, limits = (torch.tensor(each).repeat_interleave(counts, 0) for each in (model.decoding.strides, _RANGES))

    labels, all_sides, all_rays = torch.full(classes.shape[:2], NOTHING), [], []
    for image, objects in enumerate(batch.objects):
        owners = assign(objects, points, strides, limits)
        (mine,) = torch.where(owners != NOTHING)
        labels[image, mine] = objects.labels[owners[mine]]
        all_sides.append(sides_to(points[mine], objects.boxes[owners[mine]]))
        all_rays.append(ray_lengths(objects, owners[mine], points[mine], model.settings.rays))

    positive, wanted_rays = labels != NOTHING, (torch.cat(all_rays) - _OUTLINE).clamp(min=_SHORTEST)
    central = polar_centerness(wanted_rays)
    shares = central / central.sum()
    entropy = nn.functional.binary_cross_entropy_with_logits(centerness[positive][:, 0], central, reduction="sum")
    return {
        "focal": focal_loss(classes, labels),
        "polar_iou": shares @ polar_iou_loss(rays[positive], wanted_rays),
        "centerness": entropy / max(len(central), 1),
        "box_iou": shares @ box_iou_loss(sides[positive], torch.cat(all_sides)),
    }
