import numpy as np
import torch
from PIL import Image
from torchvision.models.detection.fcos import FCOS, FCOSHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor

from deploycc import builtin

SCENES = sorted(builtin.IMAGES.iterdir())


def scene(index=0, size=None):
    picture = Image.open(SCENES[index])
    return np.array(picture.resize(size) if size else picture)


def tiny_model():
    from deploycc.sources.resolve import resolve

    return resolve("maskrcnn-tiny").source.module


def toy_model():
    from bench.gpu.rig import Rig

    return Rig(None, toy=True).trained().module


def assert_matches(expected, actual, settings):
    from deploycc.evaluate.match import TOLERANCES, compare

    comparison = compare(expected, actual, settings, TOLERANCES["fp32"])
    assert comparison.matched > 0, "an empty reference proves nothing"
    assert comparison.unmatched == 0, comparison


def assert_identical(a, b):
    for name in ("boxes", "scores", "labels", "masks"):
        np.testing.assert_array_equal(getattr(a, name), getattr(b, name))


@torch.no_grad()
def small_fcos():
    """torchvision's FCOS on the built-in Mask R-CNN's trained backbone, with a seeded head that finds many boxes."""
    torch.manual_seed(0)
    backbone = tiny_model().backbone
    head = FCOSHead(backbone.out_channels, 1, 4, num_convs=1)
    for layer in head.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight.normal_(0, 0.1)
    head.regression_head.bbox_reg.bias.fill_(3)
    settings = {"min_size": 128, "max_size": 192, "topk_candidates": 40, "detections_per_img": 20}
    return FCOS(backbone, 4, head=head, **settings).eval()


@torch.no_grad()
def small_rcnn(keypoints=0):
    """torchvision's Faster R-CNN from the built-in Mask R-CNN's trained parts, or Keypoint R-CNN with a seeded head."""
    torch.manual_seed(0)
    model = toy_model()
    heads = model.roi_heads
    if keypoints:
        heads.keypoint_roi_pool = heads.mask_roi_pool
        heads.keypoint_head = KeypointRCNNHeads(model.backbone.out_channels, [16, 16])
        heads.keypoint_predictor = KeypointRCNNPredictor(16, keypoints)
    heads.mask_roi_pool = heads.mask_head = heads.mask_predictor = None
    return model.eval()


MADE_HERE = {"fcos": small_fcos, "keypoints": lambda: small_rcnn(keypoints=8)}
