"""A trained Mask R-CNN R50 on real photos, against eager torchvision built without any of our code."""

import math

import onnx
import pytest
import torch
from torchvision.models.detection import maskrcnn_resnet50_fpn

import deploycc
from deploycc.data.images import find_images


def torchvision_model(data, **settings):
    model = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, **settings)
    model.load_state_dict(torch.load(data / "maskrcnn_r50_fpn.pth"))
    return model


def photos(data, step):
    return [*find_images([data / "pennfudan/val", data / "coco50/images"]).values()][::step]


def test_photos_match_at_400_by_640(data, tmp_path):
    """Every third photo, for time. `bench.parity` runs them all."""
    bundle = deploycc.export(data / "maskrcnn_r50_fpn.pth", tmp_path / "bundle", min_size=400, max_size=640)
    report = deploycc.verify(bundle, photos(data, 3), backend="onnxruntime", source=torchvision_model(data))
    assert report.matches and len(report.images) == 27 and report.matched > 700, report

    accuracy = deploycc.evaluate_coco(
        bundle, data / "pennfudan/val", data / "pennfudan/val.json", backend="onnxruntime"
    )
    assert (accuracy.bbox["AP"], accuracy.segm["AP"]) == pytest.approx((71.5, 67.7), abs=0.1)  # torchvision's own.


def test_full_size_matches_and_builds_every_engine(data, tmp_path):
    bundle = deploycc.export(data / "maskrcnn_r50_fpn.pth", tmp_path / "bundle")
    report = deploycc.verify(bundle, photos(data, 20), backend="onnxruntime", source=torchvision_model(data))
    assert report.matches and len(report.images) == 4, report
    deploycc.calibrate(bundle, photos(data, 40), guard=False)
    for precision in ("fp16", "fp32", "int8"):
        graph = onnx.load(deploycc.build_engine(bundle, precision=precision, sm=[86]).with_suffix(".onnx")).graph
        operators = [node.op_type for node in graph.node]
        assert operators.count("LaunchPlan") == 4
        assert not {"If", "Loop", "NonZero", "RoiAlign", "NonMaxSuppression"} & {*operators}
        sizes = [[dim.dim_value or 1 for dim in output.type.tensor_type.shape.dim] for output in graph.output]
        assert 4 * sum(map(math.prod, sizes)) < 1_000_000


def test_the_kernels_match_at_224_by_320(data, tmp_path):
    """With fewer proposals than the default, for time. `bench.parity` runs the model as it is."""
    model = torchvision_model(data, min_size=224, max_size=320, rpn_post_nms_top_n_test=100, box_detections_per_img=10)
    bundle = deploycc.export(model, tmp_path / "bundle")
    report = deploycc.verify(bundle, photos(data, 1)[70], backend="interpreter", source=model)
    assert report.matches and report.matched > 3, report
