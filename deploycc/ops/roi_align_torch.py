"""`PyramidRoiAlign` on one level in PyTorch, through torchvision's operators wherever they have the mode."""

import itertools
import math

import torch
from torch import Tensor
from torchvision.ops import roi_align, roi_pool

from deploycc.ops.roi_align import PyramidRoiAlign


def pool_level(op: PyramidRoiAlign, feature: Tensor, boxes: Tensor, scale: float) -> Tensor:
    """feature [B, C, H, W], boxes [n, 5] with the image first -> [n, C, *size]."""
    if op.mode == "average":
        return roi_align(feature, boxes, op.size, scale, op.samples, op.aligned)
    if op.mode == "pool":
        return roi_pool(feature, boxes, op.size, scale)
    pooled = feature.new_zeros(len(boxes), feature.shape[1], *op.size)
    for out, box in zip(pooled, boxes, strict=True):
        image, corners = feature[int(box[0])], box[[2, 1, 4, 3]].view(2, 2)  # Rows of y and x.
        if op.mode == "mmcv_pool":
            _mmcv_pool(image, corners[0] * scale, (corners[1] + 1) * scale, out)
            continue
        sides = (corners[1] * scale - corners[0] * scale).clamp(min=0 if op.aligned else 1)
        ny, nx = (op.samples or math.ceil(side / n) for side, n in zip(sides, op.size, strict=True))
        if ny and nx:  # Give every sample a bin of its own, then take the maximum over each real bin's.
            grid = (op.size[0] * ny, op.size[1] * nx)
            if op.mode == "max":
                points = roi_align(feature, box[None], grid, scale, 1, op.aligned)[0]
            else:
                points = _largest_corners(image, corners[0] * scale - 0.5 * op.aligned, sides, grid)
            out[:] = torch.max_pool2d(points, (ny, nx))
    return pooled


def _largest_corners(image: Tensor, start: Tensor, sides: Tensor, grid: tuple[int, int]) -> Tensor:
    def taps(axis: int) -> list[tuple[Tensor, Tensor]]:
        at = start[axis] + (torch.arange(grid[axis], device=image.device) + 0.5) * sides[axis] / grid[axis]
        extent = image.shape[1 + axis]
        on_map, at = ((at >= -1) & (at <= extent)).float(), at.clamp(0, extent - 1)
        return [(at.long(), (1 - at.frac()) * on_map), ((at.long() + 1).clamp(max=extent - 1), at.frac() * on_map)]

    return torch.stack([image[:, y][:, :, x] * (wy[:, None] * wx) for y, wy in taps(0) for x, wx in taps(1)]).amax(0)


def _mmcv_pool(image: Tensor, start: Tensor, end: Tensor, out: Tensor) -> None:
    def bins(axis: int) -> list[slice]:
        count = out.shape[1 + axis]
        edges = torch.arange(count + 1, device=image.device) * ((end - start)[axis] / count) + start[axis]
        inside = edges.clamp(0, image.shape[1 + axis]).tolist()
        return [slice(math.floor(low), math.ceil(high)) for low, high in itertools.pairwise(inside)]

    if (end > start).all():
        for i, rows in enumerate(bins(0)):
            for j, columns in enumerate(bins(1)):
                if (pixels := image[:, rows, columns]).numel():
                    out[:, i, j] = pixels.amax((1, 2))
