"""Detectron2's and MMDetection's R-CNN checkpoints and configs, in the forms that users have them."""

import os
import pickle

import pytest
import torch
import yaml

from bench.oracles.mmdetection_oracle import small_picture
from deploycc import InputError, progress
from deploycc.checkpoints.python_config import merged
from deploycc.sources.resolve import resolve
from tests.support.recorded import as_text, check, recording, save, written

BASE = """
MODEL:
  META_ARCHITECTURE: "GeneralizedRCNN"
  BACKBONE: {NAME: build_resnet_fpn_backbone}
  FPN: {IN_FEATURES: [res2, res3, res4, res5]}
  ANCHOR_GENERATOR: {SIZES: [[32], [64], [128], [256], [512]]}
  RPN: {IN_FEATURES: [p2, p3, p4, p5, p6], PRE_NMS_TOPK_TEST: 100, POST_NMS_TOPK_TEST: 1000, POST_NMS_TOPK_TRAIN: 9}
  ROI_HEADS: {NAME: StandardROIHeads, IN_FEATURES: '["p2", "p3", "p4", "p5"]'}
  ROI_BOX_HEAD: {NAME: FastRCNNConvFCHead, NUM_FC: 2, POOLER_RESOLUTION: 7}
DATASETS:
  TRAIN: ("coco_2017_train",)
INPUT: {MIN_SIZE_TRAIN: "(640, 672)", MIN_SIZE_TEST: 150, MAX_SIZE_TEST: 250}
VERSION: 2
"""


@pytest.fixture(scope="module")
def faster(tmp_path_factory):
    return written("detectron2-faster", tmp_path_factory.mktemp("faster"))


def nested(key, value):
    first, _, rest = key.partition(".")
    return {first: nested(rest, value) if rest else value}


def test_a_zoo_style_config_with_a_base_and_a_training_checkpoint(tmp_path, monkeypatch):
    _, state, results = recording("detectron2-faster")
    state |= {
        "pixel_mean": torch.zeros(3, 1, 1),
        "proposal_generator.anchor_generator.cell_anchors.0": torch.ones(3, 4),
    }
    torch.save({"model": state, "trainer": {"iteration": 9}, "iteration": 9}, tmp_path / "model_final.pth")
    (tmp_path / "Base.yaml").write_text(BASE)
    (tmp_path / "own").mkdir()
    changes = "_BASE_: ../Base.yaml\nMODEL: {RPN: {POST_NMS_TOPK_TEST: 40}}\nTEST: {DETECTIONS_PER_IMAGE: 12}"
    (tmp_path / "own/config.yaml").write_text(changes)
    notes = []
    monkeypatch.setattr(progress, "note", notes.append)
    source, _, classes = resolve(tmp_path / "model_final.pth", config=tmp_path / "own/config.yaml")
    check(source.detect(small_picture()), results)
    assert classes[0] == "person"
    for assumed in (
        "MODEL.RESNETS.STRIDE_IN_1X1: True",
        "MODEL.ROI_BOX_HEAD.POOLER_TYPE: ROIAlignV2",
        "INPUT.FORMAT: BGR",
    ):
        assert assumed in notes[0]
    assert "MIN_SIZE_TEST" not in notes[0]


def test_what_weights_do_not_show_is_asked_for(faster, tmp_path):
    with pytest.raises(InputError, match=r"STRIDE_IN_1X1, PIXEL_MEAN.*--config"):
        resolve(faster[0])
    _, state, _ = recording("mmdetection-dc5")
    with pytest.raises(InputError, match=r"backbone's style.*--config"):
        resolve(save(tmp_path / "model.pth", state))


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("MODEL.ROI_HEADS.NAME", "CascadeROIHeads", "CascadeROIHeads"),
        ("MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE", True, "USE_SIGMOID_CE"),
        ("MODEL.ROI_BOX_HEAD.POOLER_TYPE", "ROIAlignRotated", "POOLER_TYPE"),
        ("MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION", 14, "size mismatch"),
        ("MODEL.FPN.FUSE_TYPE", "avg", "FUSE_TYPE"),
        ("MODEL.RESNETS.RES5_DILATION", 2, "RES5_DILATION"),
        ("MODEL.FPN.NORM", "GN", "unknown weights"),
        ("MODEL.MASKIOU_ON", True, "MASKIOU_ON, which deploycc does not implement"),
        ("MODEL.KEYPOINT_ON", True, "KEYPOINT_ON"),
        ("MODEL.ROI_HEADS.NUM_CLASSES", 3, "the weights have 80"),
        ("MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS", [[1]], "ASPECT_RATIOS as in training"),
        ("TEST.AUG.ENABLED", True, "AUG.ENABLED"),
        ("INPUT.FORMAT", "YUV-BT.601", "FORMAT"),
        ("INPUT.MIN_SIZE_TEST", 0, "min_size"),
        ("_BASE_", "../Base-RCNN-FPN.yaml", "cfg.dump"),
        ("_BASE_", "config.yaml", "leads back to itself"),
    ],
)
def test_detectron2_settings_that_would_change_results_are_refused(faster, tmp_path, key, value, named):
    config = merged(yaml.safe_load(faster[1].read_text()), nested(key, value))
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(InputError, match=named):
        resolve(faster[0], config=tmp_path / "config.yaml")


def test_early_frozen_batch_norm_gets_detectron2s_statistics(faster, tmp_path):
    content = pickle.loads(faster[0].read_bytes())
    content["model"] = {name: value for name, value in content["model"].items() if "running" not in name}
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(content, 2))
    norm = resolve(tmp_path / "model.pkl", config=faster[1]).source.module.backbone.body.layer3[2].bn2
    assert not norm.running_mean.any() and (norm.running_var == 1).all()


def test_neither_a_pickle_nor_a_config_is_run(faster, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "model.pkl").write_bytes(pickle.dumps({"model": Call()}))
    (tmp_path / "lazy.py").write_text(f"import os\nos.mkdir({str(tmp_path / 'ran')!r})")
    with pytest.raises(InputError):
        resolve(tmp_path / "model.pkl", config=faster[1])
    with pytest.raises(InputError, match="LazyConfig"):
        resolve(faster[0], config=tmp_path / "lazy.py")
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def mmdetection(tmp_path_factory):
    config, state, results = recording("mmdetection-fpn")
    return save(tmp_path_factory.mktemp("mm") / "model.pth", state, config), config, results


def test_the_config_layout_of_early_mmdetection_2(mmdetection, tmp_path):
    checkpoint, config, results = mmdetection
    layer = {"type": "RoIAlign", "sample_num": 0}
    model = {key: value for key, value in config["model"].items() if key not in ("data_preprocessor", "test_cfg")}
    for key, size in (("bbox", 7), ("mask", 14)):
        replaced = {"_delete_": True, "out_size": size, **layer}
        model = merged(model, nested(f"roi_head.{key}_roi_extractor.roi_layer", replaced))
    rpn = {
        "nms_across_levels": False,
        "nms_pre": 100,
        "nms_post": 40,
        "max_num": 40,
        "nms_thr": 0.7,
        "min_bbox_size": 0,
    }
    rcnn = {"score_thr": 0.05, "nms": {"type": "nms", "iou_thr": 0.5}, "max_per_img": 12, "mask_thr_binary": 0.5}
    steps = [
        {"type": "Resize", "keep_ratio": True},
        {"type": "Normalize", "mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375], "to_rgb": True},
        {"type": "Pad", "size_divisor": 32},
    ]
    pipeline = [{"type": "MultiScaleFlipAug", "img_scale": (250, 150), "flip": False, "transforms": steps}]
    old = {"model": model, "test_cfg": {"rpn": rpn, "rcnn": rcnn}, "data": {"test": {"pipeline": pipeline}}}
    (tmp_path / "config.py").write_text(as_text(old))
    check(resolve(checkpoint, config=tmp_path / "config.py").source.detect(small_picture()), results)


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("roi_head.type", "CascadeRoIHead", "CascadeRoIHead"),
        ("roi_head.bbox_head.loss_cls.type", "SeesawLoss", "SeesawLoss"),
        ("roi_head.bbox_head.bbox_coder.add_ctr_clamp", True, "add_ctr_clamp"),
        ("roi_head.mask_head.upsample_cfg", {"type": "carafe"}, "upsample_cfg"),
        ("roi_head.bbox_roi_extractor.type", "GenericRoIExtractor", "GenericRoIExtractor"),
        ("rpn_head.anchor_generator.scales", [4, 8], "anchors a cell"),
        ("test_cfg.rcnn.nms.type", "soft_nms", "soft_nms"),
        ("test_cfg.rcnn.mask_thr_binary", -1, "soft masks"),
        ("test_cfg.rpn.new_idea", 1, "new_idea"),
    ],
)
def test_mmdetection_settings_that_would_change_results_are_refused(mmdetection, tmp_path, key, value, named):
    (tmp_path / "config.py").write_text(as_text({"model": nested(key, value)}))
    with pytest.raises(InputError, match=named):
        resolve(mmdetection[0], config=tmp_path / "config.py")
