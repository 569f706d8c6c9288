import shutil

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import deploycc
from deploycc.builtin.maskrcnn_tiny import CLASSES
from deploycc.bundle.calibration import read_calibration
from deploycc.bundle.store import Bundle, write_manifest
from deploycc.calibrator import job
from deploycc.calibrator.guard import Ap, Judge
from deploycc.calibrator.page import page
from deploycc.calibrator.report import GUARD_REASON
from tests.support.kept import content
from tests.support.models import SCENES, tiny_model


def calibration_of(bundle):
    return read_calibration(Bundle.open(bundle), "fp16")


def test_the_trunk_and_every_head_are_calibrated(calibrated):
    bundle, report = calibrated
    calibration = calibration_of(bundle)
    assert np.isfinite([*calibration.ranges.values()]).all() and not calibration.wide
    for layers in calibration.int8_layers.values():
        assert {name.split(".")[0] for name in layers} == {"backbone", "rpn_head", "box_branch", "mask_branch"}
    assert (report.images, report.held_out) == (24, 6) and sum(layer.share for layer in report.layers) == pytest.approx(
        1
    )
    assert all(row.int8_share > 0.9 and 100 - row.ap.mask <= report.max_drop for row in report.rows[2:])


@pytest.mark.parametrize("precision", ["int8", "int8-tensorrt"])
def test_int8_keeps_the_accuracy_and_really_rounds(calibrated, scenes, precision):
    exact, coarse = (
        deploycc.evaluate_coco(calibrated[0], *scenes, backend="onnxruntime", precision=p) for p in ("fp32", precision)
    )
    assert 0 < abs(exact.segm["AP"] - coarse.segm["AP"]) < 1.5
    report = deploycc.verify(calibrated[0], SCENES, backend="onnxruntime", precision=precision)
    assert report.matches and report.max_box_error > 0.2, report


def test_the_int8_kernels_match_the_source_and_engines_build_without_images(toy_bundle, small_scene, tmp_path):
    bundle = shutil.copytree(toy_bundle, tmp_path / "bundle")
    with pytest.raises(deploycc.InputError, match="deploycc calibrate"):
        deploycc.build_engine(bundle, precision="int8")
    deploycc.calibrate(bundle, SCENES, guard=False)
    report = deploycc.verify(bundle, small_scene, backend="interpreter", precision="int8")
    assert report.matches and report.matched >= 2, report
    for plugins in (True, False):
        deploycc.build_engine(bundle, precision="int8", sm=[86], plugins=plugins)
    assert {*Bundle.open(bundle).manifest.engines} == {"fp16", "int8", "int8-no-plugins"}

    deploycc.calibrate(bundle, SCENES, precision="fp16")  # Outdates everything that is INT8.
    assert {*Bundle.open(bundle).manifest.engines} == {"fp16"} and not [*bundle.glob("int8*")]


def test_with_no_detection_the_mask_head_stays_fp16_and_the_report_says_why(bundle_copy, tmp_path):
    for grey in (100, 128):
        Image.new("RGB", (320, 256), (grey,) * 3).save(tmp_path / f"{grey}.png")
    report = deploycc.calibrate(bundle_copy, tmp_path.glob("*.png"))
    head = [layer.placements["tensorrt"] for layer in report.layers if layer.name.startswith("mask_branch")]
    assert len(head) == 6 and all(each.precision == "fp16" and "detection" in each.reason for each in head)
    assert "NOT measured" in str(report)
    assert len(deploycc.load(bundle_copy, "onnxruntime", "int8-tensorrt").predict(SCENES[:1])) == 1


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """The built-in model's function, computed through values that FP16 and INT8 cannot hold."""
    model = tiny_model()
    with torch.no_grad():
        for block, gain in (
            (model.backbone.body.layer2[0], torch.full((64,), 1e5)),
            (model.backbone.body.layer1[0], torch.ones(32).index_fill(0, torch.arange(3), 300)),
        ):
            block.bn1.weight *= gain
            block.bn1.bias *= gain
            block.conv2.weight /= gain[:, None, None]
    return deploycc.export(model, tmp_path_factory.mktemp("awkward") / "bundle", labels=CLASSES)


def test_layers_that_overflow_stay_fp32_and_the_guard_moves_the_one_that_int8_ruins(awkward, scenes, tmp_path):
    bundle = shutil.copytree(awkward, tmp_path / "bundle")
    assert deploycc.verify(bundle, SCENES[0], backend="onnxruntime", precision="fp16").matches  # Export saw to it.
    manifest = Bundle.open(bundle).manifest
    for name in ("calibration.json", "calibration.html"):
        del manifest.files[name]
        (bundle / name).unlink()
    write_manifest(bundle, manifest)
    assert not deploycc.verify(bundle, SCENES[0], backend="onnxruntime", precision="fp16").matches
    deploycc.build_engine(bundle, sm=[86])
    report = deploycc.calibrate(bundle, scenes[0], annotations=scenes[1], max_drop=2)
    assert deploycc.verify(bundle, SCENES, backend="onnxruntime", precision="fp16").matches
    assert not Bundle.open(bundle).manifest.engines  # That FP16 engine would overflow.

    kept = {layer.name: each for layer, target, each in report.kept() if target == "tensorrt"}
    assert {name for name, each in kept.items() if each.precision == "fp32"} == {
        f"backbone.body.layer2.0.conv{n}" for n in (1, 2)
    }
    assert [name for name, each in kept.items() if each.reason == GUARD_REASON] == ["backbone.body.layer1.0.conv2"]
    assert report.annotated and report.rows[0].ap.mask - report.rows[2].ap.mask <= 2
    deploycc.build_engine(bundle, precision="int8", sm=[86])


def test_partial_sums_that_overflow_are_found_though_the_total_is_small(tiny_bundle, tmp_path, monkeypatch):
    model = tiny_model()
    with torch.no_grad():  # Two equal hidden units, whose large contributions to the next layer cancel.
        first, second = model.roi_heads.box_head.fc6, model.roi_heads.box_head.fc7
        first.weight[:2], first.bias[:2] = 0, 500
        second.weight[:, 0], second.weight[:, 1] = 200, -200
    graph, changed = onnx.load(tiny_bundle / "model.onnx"), model.roi_heads.box_head.state_dict()
    for tensor in graph.graph.initializer:  # This saves tracing the model again.
        if (name := tensor.name.removeprefix("box_branch.head.0.")) in changed:
            tensor.raw_data = changed[name].numpy().tobytes()
    monkeypatch.setattr("deploycc.exporter.bundle.to_onnx", lambda *_: graph)
    report = deploycc.calibrate(deploycc.export(model, tmp_path / "bundle"), SCENES, precision="fp16", guard=False)
    ((layer, _, placement),) = report.kept()
    assert layer.name.endswith("fc7") and placement.precision == "fp32" and "partial sums" in placement.reason


def test_a_limit_that_cannot_be_met_fails_and_changes_nothing(calibrated, tmp_path, monkeypatch):
    bundle = shutil.copytree(calibrated[0], tmp_path / "bundle")
    monkeypatch.setattr(
        Judge, "measure", lambda _, precision, *rest: Ap(box=0, mask=100 if precision == "fp16" else 90)
    )
    with pytest.raises(deploycc.DeployccError, match=r"loses 10\.0 mask AP.*--max-drop") as caught:
        deploycc.calibrate(bundle, SCENES, method="minmax")
    assert caught.value.exit_status == 1 and content(bundle) == content(calibrated[0])


def test_an_interruption_and_bad_folders_change_nothing(bundle_copy, tiny_bundle, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (photos := tmp_path / "photos").mkdir()
    with pytest.raises(deploycc.InputError, match="holds no images"):
        deploycc.calibrate(bundle_copy, photos)
    shutil.copy(SCENES[0], photos)
    with pytest.raises(deploycc.InputError, match="only one"):
        deploycc.calibrate(bundle_copy, photos)
    (photos / "bad.jpg").write_text("no picture")
    with pytest.raises(deploycc.InputError, match=r"bad\.jpg cannot be read"):
        deploycc.calibrate(bundle_copy, photos)
    monkeypatch.setattr(job, "write_manifest", interrupt)
    with pytest.raises(KeyboardInterrupt):
        deploycc.calibrate(bundle_copy, SCENES, guard=False)
    assert content(bundle_copy) == content(tiny_bundle)


def test_the_page_is_self_contained_and_names_stay_text(calibrated):
    bundle, report = calibrated
    assert (bundle / "calibration.html").read_text() == page(report)
    layer = report.layers[1].model_copy(update={"name": "<script>"})
    html = page(report.model_copy(update={"model": "<img src=x>{0}", "layers": (layer,)}))
    assert not any(text in html for text in ("<script", "<img", "http", "<link"))
    assert html.count("<rect") == 1 and "&lt;img src=x&gt;{0}" in html
