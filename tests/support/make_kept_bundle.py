"""Make the bundle that later versions must open: `python -m tests.support.make_kept_bundle FOLDER`.

It is a minute Mask R-CNN with seeded weights, calibrated, beside a picture and torchvision's own results for it.
Once a release has shipped, its folder under tests/kept is never made again. A new format gets a new folder.
"""

import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign
from torchvision.transforms.functional import to_tensor

import deploycc
from tests.support.models import SCENES, scene

WIDTH = 16


@torch.no_grad()
def minute_model():
    torch.manual_seed(0)
    stem = nn.Sequential(Conv2dNormActivation(3, 8, stride=2), Conv2dNormActivation(8, WIDTH, stride=2))
    body = nn.Sequential(OrderedDict(stem=stem, stage=Conv2dNormActivation(WIDTH, WIDTH, stride=2)))
    model = MaskRCNN(
        BackboneWithFPN(body, {"stem": "0", "stage": "1"}, [WIDTH, WIDTH], WIDTH),
        min_size=48,
        max_size=64,
        rpn_anchor_generator=AnchorGenerator(((12,), (20,), (32,)), ((1.0,),) * 3),
        rpn_pre_nms_top_n_test=10,
        rpn_post_nms_top_n_test=6,
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=80),
        box_head=TwoMLPHead(WIDTH * 4, WIDTH),
        box_predictor=FastRCNNPredictor(WIDTH, 3),
        box_detections_per_img=4,
        mask_roi_pool=MultiScaleRoIAlign(["0", "1"], 4, 2, canonical_scale=80),
        mask_head=MaskRCNNHeads(WIDTH, (WIDTH,), dilation=1),
        mask_predictor=MaskRCNNPredictor(WIDTH, WIDTH, 3),
    )
    for layer in model.modules():  # The usual small weights would leave all scores nearly equal.
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear" if len(layer.weight) < 8 else "relu")
    for layer in (model.rpn.head.bbox_pred, model.roi_heads.box_predictor.bbox_pred):
        layer.weight *= 0.05
    model.roi_heads.box_predictor.cls_score.weight *= 0.2
    return model.eval()


@torch.no_grad()
def main(folder):
    model, pixels = minute_model(), scene(0, (120, 90))
    bundle = deploycc.export(model, folder / "bundle", max_batch=2, labels=["cat", "crème brûlée"])
    deploycc.calibrate(bundle, SCENES, guard=False)
    Image.fromarray(pixels).save(folder / "picture.png")
    (found,) = model([to_tensor(pixels)])
    found["masks"] = found["masks"][:, 0] > 0.5
    np.savez_compressed(folder / "results.npz", **{name: value.numpy() for name, value in found.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
