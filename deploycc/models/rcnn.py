"""Mask R-CNN as one graph. It holds the source model's own layers, and ops in place of its irregular steps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from deploycc.models.normalize import Normalize
from deploycc.models.trunk import pyramid_of
from deploycc.ops import BoxNms, DropPadding, Proposals, PyramidRoiAlign, RestorePadding, Stage


class RoiBranch(nn.Module):
    """Pools the real RoIs from the named feature maps and runs a head on them."""

    def __init__(self, levels: Sequence[str], pool: PyramidRoiAlign, head: nn.Module) -> None:
        super().__init__()
        self.levels, self.pool, self.head = tuple(levels), pool, head

    def forward(self, features: dict[str, Tensor], rois: Tensor, image_index: Tensor) -> Tensor:
        (pooled,) = self.pool(rois, image_index, *(features[level] for level in self.levels))
        return self.head(pooled)


def image_index_of(count: Tensor, slots: int) -> Tensor:
    """count [B, 1] -> [B * slots] int32: the image of each row, or -1 for padding."""
    images = torch.arange(count.shape[0], dtype=torch.int32, device=count.device)[:, None]
    real = torch.arange(slots, dtype=torch.int32, device=count.device) < count
    return torch.where(real, images, -1).flatten()


class MaskRcnn(nn.Module):
    """images [B, 3, H, W], image_sizes [B, 2] -> count, boxes, scores, labels, masks [B, K, M, M]."""

    OUTPUTS = ("count", "boxes", "scores", "labels", "masks")

    def __init__(
        self,
        *,
        normalize: Normalize,
        backbone: nn.Module,  # Gives named feature maps, or a single one, which is named "0".
        rpn_head: nn.Module,  # Gives the `heads` of `Proposals` for a list of feature maps.
        proposals: Proposals,
        box_branch: RoiBranch,  # Gives class logits and deltas.
        box_nms: BoxNms,
        mask_branch: RoiBranch,  # Gives mask logits for every class.
    ) -> None:
        super().__init__()
        self.normalize, self.backbone, self.rpn_head = normalize, backbone, rpn_head
        self.proposals, self.box_branch, self.box_nms, self.mask_branch = (
            proposals,
            box_branch,
            box_nms,
            mask_branch,
        )

    def forward(self, images: Tensor, image_sizes: Tensor) -> tuple[Tensor, ...]:
        features = pyramid_of(self.normalize, self.backbone, images, image_sizes)
        heads = [Stage(name=f"rpn/{i}")(head)[0] for i, head in enumerate(self.rpn_head([*features.values()]))]
        roi_count, rois, _ = self.proposals(images, image_sizes, *heads)
        (rois,) = Stage(name="proposals")(rois)

        r = self.proposals.post_nms_top_k
        slots = image_index_of(roi_count, r)
        predictions = self.box_branch(features, *DropPadding()(rois.flatten(0, 1), slots))
        logits, deltas = (RestorePadding()(rows, slots)[0].reshape(-1, r, rows.shape[1]) for rows in predictions)
        count, boxes, scores, labels = self.box_nms(logits, deltas, rois, roi_count, image_sizes)

        k = self.box_nms.max_detections
        slots = image_index_of(count, k)
        real_boxes, real_labels, image_index = DropPadding()(boxes.flatten(0, 1), labels.flatten(), slots)
        logits = self.mask_branch(features, real_boxes, image_index)
        logits = logits.gather(1, real_labels.long()[:, None, None, None].expand(-1, 1, *logits.shape[2:]))
        (masks,) = RestorePadding()(logits.float().sigmoid(), slots)
        masks = torch.where((slots >= 0)[:, None, None, None], masks, 0.0)
        return count, boxes, scores, labels, masks.reshape(-1, k, *masks.shape[2:])
