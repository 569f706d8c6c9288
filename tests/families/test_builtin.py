"""Each trained built-in model, all the way: both CPU backends, INT8, engines, and the TensorRT backend's logic."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import deploycc
from bench.gpu.families import check_bundle
from bench.gpu.rig import Rig
from deploycc import builtin
from deploycc.cuda import find_gpu
from deploycc.data.images import read_frame
from deploycc.data.inputs import model_inputs
from models.scenes import generate
from tests.support import simulated_gpu
from tests.support.commands import output_of
from tests.support.datasets import write_scenes
from tests.support.models import SCENES, scene
from tests.support.simulate import simulate

TRAINED = [name for name in builtin.MODELS if name != "maskrcnn-tiny"]
every = pytest.mark.parametrize("name", [*TRAINED, "fcos"])


@pytest.fixture(scope="module")
def unseen(made_once):
    return made_once("unseen-scenes", lambda folder: write_scenes(folder, 100, seed=8))


@pytest.fixture
def strip(name, tmp_path):
    """Two shapes on a small canvas, for Triton's interpreter."""
    Image.fromarray(generate((7, 9, 0), 384, 128 if name == "fcos" else 64, objects=2).image).save(
        tmp_path / "strip.png"
    )
    return tmp_path / "strip.png"


@pytest.fixture
def calibrated_bundle(name, builtin_bundle, made_once, scenes):
    def make(folder):
        deploycc.calibrate(shutil.copytree(builtin_bundle(name), folder), scenes[0], guard=False)

    return made_once(f"{name}-int8", make)


@every
def test_onnxruntime_matches_at_every_size_and_on_a_blank(name, builtin_bundle, tmp_path):
    Image.new("RGB", (90, 300), "grey").save(tmp_path / "blank.png")
    report = deploycc.verify(builtin_bundle(name), [*SCENES, tmp_path / "blank.png"], backend="onnxruntime")
    assert report.matches and report.matched >= 20, report


@every
def test_the_kernels_match(name, builtin_bundle, strip):
    report = deploycc.verify(builtin_bundle(name), strip, backend="interpreter")
    assert report.matches, report


@every
def test_a_batch_equals_its_images_alone(name, builtin_bundle):
    predictor = deploycc.load(builtin_bundle(name), "onnxruntime")
    images = scene(0), np.zeros_like(scene(0)), scene(1)
    frames = [read_frame(image, predictor.bundle.manifest) for image in images]
    together = predictor.runner.run(model_inputs(frames))
    for at, frame in enumerate(frames):
        alone = predictor.runner.run(model_inputs([frame]))
        for key, values in alone.items():
            np.testing.assert_allclose(together[key][at], values[0], atol=2e-3)
            assert key in ("count", "segments") or not values[0, alone["count"].item() :].any()


@pytest.mark.parametrize("name", TRAINED)
def test_accuracy_and_what_int8_costs(name, calibrated_bundle, unseen):
    def figure(precision):
        panoptic = name == "maxdeeplab-tiny"
        annotations = unseen / ("panoptic.json" if panoptic else "annotations.json")
        report = deploycc.evaluate_coco(
            calibrated_bundle, unseen / "images", annotations, backend="onnxruntime", precision=precision
        )
        return report.panoptic["PQ"] if panoptic else report.segm["AP"]

    exact = figure("fp32")
    assert exact >= 50
    assert figure("int8") >= exact - 1 and figure("int8-tensorrt") >= exact - 1


def on_the_simulated_gpu(bundle, picture):
    simulated_gpu.install(bundle)
    return dict(check_bundle(Rig(bundle.parent, toy=True), bundle, picture, ("fp16",)))


@every
def test_engines_build_and_the_backend_drives_them(name, calibrated_bundle, strip, tmp_path):
    """tests/plugins drives the backend for every family. Here two also run their FP16 kernels."""
    bundle = shutil.copytree(calibrated_bundle, tmp_path / name)
    deploycc.build_engine(bundle, precision="int8", sm=[86])
    if find_gpu() or name not in ("solov2-tiny", "maxdeeplab-tiny"):
        deploycc.build_engine(bundle, sm=[86])
    else:
        assert simulate(on_the_simulated_gpu, bundle, strip)
    engines = deploycc.load(bundle, "onnxruntime").bundle.manifest.engines
    assert engines.keys() == {"fp16", "int8"} and all(engine.plugins for engine in engines.values())


@pytest.mark.parametrize(("name", "metric"), [("maxdeeplab-tiny", "PQ"), ("fcos", "box AP")])
def test_the_guard_holds_the_familys_own_metric(name, metric, builtin_bundle, tmp_path):
    report = deploycc.calibrate(shutil.copytree(builtin_bundle(name), tmp_path / "b"), SCENES, max_drop=100)
    assert f"{metric} may drop" in str(report) and report.rows[0].ap.held == pytest.approx(100)
    assert all(row.ap.held > 50 for row in report.rows)


@pytest.mark.parametrize(
    ("name", "fields", "shape"),
    [
        ("solov2-tiny", {"segmentation"}, "masks [B, 30, H / 4, W / 4]"),
        ("polarmask-tiny", {"segmentation", "polygon"}, "source_sizes [B, 2]"),
        ("maxdeeplab-tiny", {"segmentation"}, "segments [B, H, W]"),
        ("keypoints", {"keypoints", "keypoint_scores"}, ", 8, 3]"),
        ("fcos", set(), "labels [B, 20]\n"),
    ],
)
def test_commands_write_each_form(name, fields, shape, builtin_bundle, tmp_path):
    bundle = builtin_bundle(name)
    output_of("predict", bundle, builtin.IMAGES, "--json", tmp_path / "out.json", "--overlay", tmp_path / "overlays")
    records = json.loads((tmp_path / "out.json").read_text())
    assert records[0].keys() == {"file_name", "image_id", "category_id", "score", "bbox", *fields}
    assert shape in output_of("inspect", bundle)
    assert "eager" in output_of(
        "bench", bundle, "--seconds", 0, "--backend", "onnxruntime", "--baseline", "eager", "--quick"
    )
    if name == "maxdeeplab-tiny":  # Its own panoptic files, taken as the truth, score 100.
        truth = tmp_path / "out.panoptic.json"
        output_of("eval", bundle, "--images", builtin.IMAGES, "--annotations", truth, "--json", tmp_path / "pq.json")
        assert json.loads((tmp_path / "pq.json").read_text())["panoptic"]["PQ"] == 100


def test_a_wrong_source_is_traced_to_its_stage(builtin_bundle):
    from deploycc.sources.resolve import resolve

    model = resolve("solov2-tiny").source.module
    model.head.conv_cls.bias.data += 1
    report = deploycc.verify(builtin_bundle("solov2-tiny"), SCENES[0], backend="onnxruntime", source=model)
    assert report.verdict == "mismatch" and report.divergence.stage == "class head"
