from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import deploycc
from deploycc.bundle.manifest import Postprocess
from deploycc.data.detections import Detections
from deploycc.evaluate.match import TOLERANCES, compare
from deploycc.forms import box_masks
from tests.support.models import SCENES, tiny_model

SETTINGS = Postprocess(score_threshold=0.05, iou_threshold=0.5, max_detections=3, mask_size=28)
A, B = (0.9, 0, 40), (0.8, 100, 140)


def found(*rows):
    """Each row is a score and a box's left and right. Masks fill their boxes."""
    boxes = np.array([[x1, 0, x2, 40] for _, x1, x2 in rows], np.float32).reshape(-1, 4)
    masks = np.zeros((len(rows), 40, 300), bool)
    for mask, (x1, _, x2, _) in zip(masks, boxes.astype(int), strict=True):
        mask[:, x1:x2] = True
    return Detections.from_masks(boxes, np.array([row[0] for row in rows]), np.ones(len(rows), int), masks)


@pytest.mark.parametrize(
    ("expected", "actual", "counts"),
    [
        (found(A, B), found(B, (0.9009, 0.4, 40)), (2, 0, 0)),
        (found(A), found((0.902, 0, 40)), (0, 1, 0)),
        (found(A), found((0.9, 0.6, 40)), (0, 1, 0)),
        (found(A), replace(found(A), labels=np.array([2])), (0, 1, 0)),
        (found(A), replace(found((0.9, 1, 40)), boxes=found(A).boxes), (0, 1, 0)),
        (found(A), found(A, A), (1, 1, 0)),
        (found(A, B), found(), (0, 2, 0)),
        (found(A, (0.0505, 100, 140)), found(A), (1, 0, 1)),
        (found(A, B, (0.5, 200, 240)), found(A, B, (0.5002, 250, 290)), (2, 0, 2)),
        (found(A, (0.7, 0, 20.01)), found(A, (0.6, 0, 15)), (1, 0, 2)),
    ],
    ids=["within", "score", "box", "label", "mask", "double", "lost", "threshold", "cut-off", "nms and knock-on"],
)
def test_what_matches(expected, actual, counts):
    result = compare(expected, actual, SETTINGS, TOLERANCES["fp32"])
    assert (result.matched, result.unmatched, result.left_out) == counts


def test_the_bundle_matches_in_both_precisions(tiny_bundle):
    exact, half = (deploycc.verify(tiny_bundle, SCENES, backend="onnxruntime", precision=p) for p in ("fp32", "fp16"))
    assert exact.matches and half.matches and exact.matched >= 28
    assert half.max_box_error > 10 * exact.max_box_error


@pytest.mark.parametrize(
    ("change", "stage"),
    [
        (lambda m: setattr(m.transform, "image_mean", [0.4, 0.5, 0.6]), "resizing and normalisation"),
        (lambda m: m.backbone.body.layer2[0].conv1.weight.data.mul_(1.2), "backbone"),
        (lambda m: m.rpn.head.bbox_pred.bias.data.add_(0.1), "RPN head"),
        (lambda m: setattr(m.rpn, "nms_thresh", 0.3), "proposals"),
        (lambda m: m.roi_heads.box_predictor.bbox_pred.bias.data.add_(0.5), "box head and NMS"),
        (lambda m: m.roi_heads.mask_predictor.mask_fcn_logits.bias.data.add_(2), "mask head"),
    ],
)
def test_a_mismatch_names_the_first_stage_that_diverges(tiny_bundle, change, stage):
    model = tiny_model()
    change(model)
    report = deploycc.verify(tiny_bundle, SCENES[0], backend="onnxruntime", source=model)
    assert report.verdict == "mismatch" and report.divergence.stage == stage and stage in str(report)


def test_a_fault_in_pasting_is_named(tiny_bundle, monkeypatch):
    blend = box_masks.blend
    monkeypatch.setattr(box_masks, "blend", lambda *arguments: 0.75 * blend(*arguments))
    assert deploycc.verify(tiny_bundle, SCENES[0], backend="torch").divergence.stage == "mask pasting"


def test_an_empty_reference_proves_nothing(tiny_bundle, tmp_path):
    Image.new("RGB", (300, 200), "grey").save(tmp_path / "blank.png")
    report = deploycc.verify(tiny_bundle, tmp_path)
    assert report.verdict == "inconclusive" and not report.matches
