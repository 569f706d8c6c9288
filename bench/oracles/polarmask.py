"""PolarMask's own head, decoding and mask filling, from a checkout, on MMDetection 3's ResNet and FPN.

The checkout needs CUDA and a PyTorch of 2019, so only its Python files that do inference are loaded. Its compiled NMS
is stood in for by the rule of its CUDA kernel, and `.cuda()` is taken out of the head's text.
"""

import ast
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_DEFINITIONS = {
    "mmdet/core/utils/misc.py": ["multi_apply"],
    "mmdet/core/bbox/transforms.py": ["distance2bbox", "bbox_mask2result"],
    "mmdet/core/post_processing/bbox_nms.py": ["multiclass_nms_with_mask"],
    "mmdet/datasets/transforms.py": ["ImageTransform"],
    "mmdet/models/anchor_heads/polarmask_head.py": ["PolarMask_Head", "distance2mask"],
}


def _nms(rows: Tensor, iou_thr: float) -> tuple[Tensor, Tensor]:
    """Rows of a box and a score. A side counts both of its end pixels."""
    order, kept = rows[:, 4].argsort(descending=True), []
    areas = (rows[:, 2:4] - rows[:, :2] + 1).prod(1)
    while len(order):
        best, order = order[0], order[1:]
        kept.append(best)
        low, high = torch.maximum(rows[best, :2], rows[order, :2]), torch.minimum(rows[best, 2:4], rows[order, 2:4])
        shared = (high - low + 1).clamp(min=0).prod(1)
        order = order[shared / (areas[best] + areas[order] - shared) <= iou_thr]
    return rows[torch.stack(kept)], torch.stack(kept)


def _definitions(checkout: Path) -> SimpleNamespace:
    import functools
    import math

    import cv2
    import mmcv
    from mmcv.cnn import ConvModule, Scale

    scope: dict[str, Any] = {"torch": torch, "nn": nn, "np": np, "math": math, "cv2": cv2, "mmcv": mmcv}
    scope |= {"ConvModule": ConvModule, "Scale": Scale, "partial": functools.partial, "INF": 1e8}
    scope |= {"nms_wrapper": SimpleNamespace(nms=_nms), "build_loss": lambda _: None}
    scope |= {"mask_util": SimpleNamespace(encode=lambda mask: [mask[..., 0]])}
    scope |= {"HEADS": SimpleNamespace(register_module=lambda kind: kind), "force_fp32": lambda **_: lambda f: f}
    for file, names in _DEFINITIONS.items():
        tree = ast.parse((checkout / file).read_text().replace(".cuda()", ""))
        tree.body = [node for node in tree.body if getattr(node, "name", None) in names]
        exec(compile(tree, file, "exec"), scope)
    return SimpleNamespace(**scope)


class PolarMask(nn.Module):
    def __init__(self, checkout: Path, config: Any) -> None:
        from mmdet.models import FPN, ResNet

        super().__init__()
        self.code, self.config = _definitions(checkout), config
        backbone, neck, head = (
            {k: v for k, v in config.model[part].items() if k != "type"} for part in ("backbone", "neck", "bbox_head")
        )
        assert neck.pop("extra_convs_on_inputs") is False
        self.backbone, self.neck = ResNet(**backbone), FPN(**neck | {"add_extra_convs": "on_output"})
        self.bbox_head = self.code.PolarMask_Head(**head)

    @torch.no_grad()
    def detect(self, bgr: Any) -> dict[str, Any]:
        test, settings = self.config.data.test, self.config.test_cfg
        transform = self.code.ImageTransform(size_divisor=test.size_divisor, **test.img_norm_cfg)
        image, shape, _, scale = transform(bgr, test.img_scale, keep_ratio=test.resize_keep_ratio)
        meta = {"img_shape": shape, "ori_shape": bgr.shape, "scale_factor": scale}
        outputs = self.bbox_head(self.neck(self.backbone(torch.from_numpy(image.copy())[None])))
        ((rows, labels, polygons),) = self.bbox_head.get_bboxes(*outputs, [meta], settings, True)
        by_class = self.code.bbox_mask2result(rows, polygons, labels, self.bbox_head.num_classes, meta)[1]
        masks = np.array([by_class[label].pop(0) for label in labels], bool).reshape(-1, *bgr.shape[:2])
        found = {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": labels, "polygons": polygons.transpose(1, 2)}
        return {name: values.numpy() for name, values in found.items()} | {"masks": masks}
