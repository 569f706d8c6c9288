"""Full-width models on seeded weights, against what MMDetection and PolarMask's own code found with them."""

import re

import pytest

from bench.oracles.mmdetection_oracle import CONFIGS, small_picture
from bench.oracles.results import detections_of
from deploycc.evaluate.match import TOLERANCES, compare
from deploycc.sources.resolve import resolve
from tests.support.recorded import recording, save


def check(source, results):
    picture = small_picture()
    expected = detections_of(results, picture.shape[:2])
    comparison = compare(expected, source.detect(picture), source.postprocess(), TOLERANCES["fp32"])
    assert comparison.unmatched == 0 and comparison.matched >= 11


@pytest.mark.parametrize("name", CONFIGS)
def test_it_matches_its_framework(name, tmp_path):
    config, state, results = recording(name)
    check(resolve(save(tmp_path / "model.pth", state, config)).source, results)


ORIGINAL_NAMES = {
    r"mask_head\.mask_feature_head\.conv_pred": "mask_feat_head.conv_pred.0",
    r"mask_head\.mask_feature_head": "mask_feat_head",
    r"^mask_head": "bbox_head",
    "cls_convs": "cate_convs",
    "mask_convs": "ins_convs",
    "conv_mask_list_": "dsolo_ins_list_",
    "conv_mask_list": "solo_ins_list",
    "conv_kernel": "solo_kernel",
}
ORIGINAL_CONFIG = """
model = dict(
    type={model!r}, pretrained='torchvision://resnet',
    backbone=dict(type='ResNet', num_stages=4, out_indices=(0, 1, 2, 3), frozen_stages=1, style='pytorch'),
    neck=dict(type='FPN', out_channels=256, start_level=0, num_outs=5),
    bbox_head=dict(
        type={head!r}, num_classes=81, seg_feat_channels=256, strides=[8, 8, 16, 32, 32], sigma=0.2,
        num_grids=[40, 36, 24, 16, 12], cate_down_pos=0, with_deform=False, loss_ins=dict(type='DiceLoss')))
test_cfg = dict(nms_pre=100, score_thr=0.1, mask_thr=0.5, update_thr=0.05, kernel='gaussian', sigma=2.0, max_per_img=12)
norm = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True)
steps = [dict(type='Resize', keep_ratio=True), dict(type='RandomFlip'), dict(type='Normalize', **norm),
         dict(type='Pad', size_divisor=32), dict(type='Collect', keys=['img'])]
data = dict(test=dict(pipeline=[dict(type='MultiScaleFlipAug', img_scale=(256, 160), flip=False, transforms=steps)]))
gpu_ids = range(8)
"""


@pytest.mark.parametrize(
    ("name", "model", "head"),
    [
        ("solo", "SOLO", "SOLOHead"),
        ("decoupled-solo-light", "SOLO", "DecoupledSOLOLightHead"),
        ("solov2-light", "SOLOv2", "SOLOv2Head"),
    ],
)
def test_the_original_repositorys_names_and_config(name, model, head, tmp_path):
    _, state, results = recording(name)
    for old, new in (ORIGINAL_NAMES | {"conv_cls": "dsolo_cate" if "decoupled" in name else "solo_cate"}).items():
        state = {re.sub(old, new, key): value for key, value in state.items()}
    names = [f"thing {label}" for label in range(80)]
    path = save(tmp_path / "model.pth", state, CLASSES=names, config=None)
    (tmp_path / "config.py").write_text(ORIGINAL_CONFIG.format(model=model, head=head))
    source, _, classes = resolve(path, config=tmp_path / "config.py")
    check(source, results)
    assert list(classes) == names
