"""Faster, Mask and Keypoint R-CNN as one graph: dense layers, and ops in place of the irregular steps."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from deploycc.models.normalize import Normalize
from deploycc.models.trunk import pyramid_of
from deploycc.ops import BoxNms, DropPadding, Keypoints, Proposals, PyramidRoiAlign, RestorePadding, Stage


class RoiBranch(nn.Module):
    """Pools the real RoIs from the named feature maps and runs a head on them."""

    def __init__(self, levels: Sequence[str], pool: PyramidRoiAlign, head: nn.Module) -> None:
        super().__init__()
        self.levels, self.pool, self.head = tuple(levels), pool, head

    def forward(self, features: dict[str, Tensor], rois: Tensor, image_index: Tensor, shared: nn.Module) -> Tensor:
        (pooled,) = self.pool(rois, image_index, *(features[level] for level in self.levels))
        return self.head(shared(pooled))


def image_index_of(count: Tensor, slots: int) -> Tensor:
    """count [B, 1] -> [B * slots] int32: the image of each row, or -1 for padding."""
    images = torch.arange(count.shape[0], dtype=torch.int32, device=count.device)[:, None]
    real = torch.arange(slots, dtype=torch.int32, device=count.device) < count
    return torch.where(real, images, -1).flatten()


def level_areas(level_of: Callable[[Tensor], Tensor]) -> tuple[float, ...]:
    """The least FP32 area that a framework's own formula sends to each level from 0, by bisecting its bits."""

    def area(bits: int) -> float:
        return float(np.int32(bits).view(np.float32))

    areas = [0.0]
    while True:
        low, high = 0, 0x7F800000  # 0 and infinity.
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if level_of(torch.tensor(area(middle))) >= len(areas) else (middle, high)
        if area(high) == math.inf:
            return tuple(areas)
        areas.append(area(high))


def without_empty(boxes: Tensor, *others: Tensor) -> list[Tensor]:
    """The count, and the padded detections without those whose box has no area. The rest move up."""
    kept = (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])
    rows = torch.arange(kept.shape[1], dtype=torch.int32, device=kept.device)
    before = (kept[:, None, :] & (rows <= rows[:, None])).sum(2, dtype=torch.int32)
    # Row j comes from the first row that has j + 1 kept ones up to it.
    source = (before[:, None, :] <= rows[:, None]).sum(2).clamp(max=len(rows) - 1)
    count = before[:, -1:]
    real = rows < count
    boxes = torch.where(real[..., None], boxes.gather(1, source[..., None].expand(-1, -1, 4)), 0.0)
    return [count, boxes, *(torch.where(real, values.gather(1, source), 0) for values in others)]


class Rcnn(nn.Module):
    """images [B, 3, H, W], image_sizes [B, 2] -> count, boxes, scores, labels, and one of `masks` [B, K, M, M] and
    `keypoints` [B, K, J, 3] if there is a branch for it.
    """

    def __init__(
        self,
        *,
        normalize: Normalize,
        backbone: nn.Module,  # Gives named feature maps, or a single one, which is named "0".
        rpn_head: nn.Module,  # Gives the `heads` of `Proposals` for a list of feature maps.
        proposals: Proposals,
        box_branch: RoiBranch,  # Gives class logits and deltas.
        box_nms: BoxNms,
        mask_branch: RoiBranch | None = None,  # Gives mask logits for every class, or one for all.
        keypoint_branch: RoiBranch | None = None,  # Gives a heatmap for every keypoint.
        shared_head: nn.Module | None = None,  # Comes between pooling and each head: a C4 model's last stage.
        drops_empty: bool = False,  # Whether boxes with no area are dropped, after they took their places.
    ) -> None:
        super().__init__()
        self.normalize, self.backbone, self.rpn_head, self.proposals = normalize, backbone, rpn_head, proposals
        self.box_branch, self.box_nms, self.drops_empty = box_branch, box_nms, drops_empty
        self.mask_branch, self.keypoint_branch = mask_branch, keypoint_branch
        self.shared_head = shared_head or nn.Identity()
        last = ["masks"] if mask_branch else ["keypoints"] if keypoint_branch else []
        self.OUTPUTS = ("count", "boxes", "scores", "labels", *last)

    def forward(self, images: Tensor, image_sizes: Tensor) -> tuple[Tensor, ...]:
        features = pyramid_of(self.normalize, self.backbone, images, image_sizes)
        heads = [Stage(name=f"rpn/{i}")(head)[0] for i, head in enumerate(self.rpn_head([*features.values()]))]
        roi_count, rois, _ = self.proposals(images, image_sizes, *heads)
        (rois,) = Stage(name="proposals")(rois)

        r = self.proposals.post_nms_top_k
        slots = image_index_of(roi_count, r)
        predictions = self.box_branch(features, *DropPadding()(rois.flatten(0, 1), slots), self.shared_head)
        logits, deltas = (RestorePadding()(rows, slots)[0].reshape(-1, r, rows.shape[1]) for rows in predictions)
        found = self.box_nms(logits, deltas, rois, roi_count, image_sizes)
        count, boxes, scores, labels = without_empty(*found[1:]) if self.drops_empty else found
        if (branch := self.mask_branch or self.keypoint_branch) is None:
            return count, boxes, scores, labels

        k = self.box_nms.max_detections
        slots = image_index_of(count, k)
        real_boxes, real_labels, image_index = DropPadding()(boxes.flatten(0, 1), labels.flatten(), slots)
        logits = branch(features, real_boxes, image_index, self.shared_head)
        if self.keypoint_branch:
            (shapes,) = Keypoints()(logits, real_boxes, image_index)
        else:
            if logits.shape[1] > 1:
                logits = logits.gather(1, real_labels.long()[:, None, None, None].expand(-1, 1, *logits.shape[2:]))
            shapes = logits[:, 0].float().sigmoid()
        shapes = torch.where((slots >= 0)[:, None, None], RestorePadding()(shapes, slots)[0], 0.0)
        return count, boxes, scores, labels, shapes.reshape(-1, k, *shapes.shape[1:])
