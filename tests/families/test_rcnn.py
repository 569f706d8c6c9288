"""R-CNNs on seeded weights, against what Detectron2 and MMDetection found with them, and against torchvision."""

import shutil

import numpy as np
import pytest
import torch

import deploycc
from bench.oracles.mmdetection_oracle import small_picture
from bench.oracles.rcnn_frameworks import MODELS
from deploycc.bundle.manifest import Preprocess
from deploycc.data.detections import Detections
from deploycc.data.images import Frame
from deploycc.evaluate.match import TOLERANCES, compare, compare_with_source
from deploycc.models.rcnn import without_empty
from deploycc.runtime.backends.torch import TorchBackend
from deploycc.sources.resolve import resolve
from tests.support.models import SCENES, assert_matches, scene, small_rcnn
from tests.support.recorded import check, written


@pytest.mark.parametrize("name", MODELS)
def test_it_matches_its_framework(name, tmp_path):
    checkpoint, config, results = written(name, tmp_path)
    check(resolve(checkpoint, config=config).source.detect(small_picture()), results)


def test_a_c4_bundle_matches_detectron2_and_builds(tmp_path):
    """It has the most that torchvision's lacks: no padding, Pillow's resize, and a stage that two heads share."""
    checkpoint, config, results = written("detectron2-c4", tmp_path)
    bundle = deploycc.export(checkpoint, tmp_path / "bundle", config=config)
    check(deploycc.load(bundle, "onnxruntime").predict([small_picture()])[0], results)
    assert deploycc.verify(bundle, SCENES[1], backend="onnxruntime").matches
    report = deploycc.calibrate(bundle, SCENES, guard=False)
    assert report.rows[-1].int8_share > 0.5
    assert deploycc.build_engine(bundle, precision="int8", sm=[86]).stat().st_size


@pytest.mark.parametrize(
    ("source", "size"), [((480, 640), (800, 1067)), ((427, 1000), (569, 1333)), ((7, 7), (800, 800))]
)
def test_detectron2s_sizes(source, size):
    assert Preprocess(min_size=800, max_size=1333, pad_multiple=1, rounding="two_steps").resized(source) == size


def test_boxes_with_no_area_are_dropped_and_the_rest_move_up():
    boxes = torch.tensor([[[0.0, 0, 2, 2], [5, 1, 5, 9], [1, 1, 3, 3], [0, 0, 0, 0]], [[4, 4, 6, 4]] * 4])
    count, boxes, scores = without_empty(boxes, torch.tensor([[9.0, 8, 7, 0]] * 2))
    assert count.tolist() == [[2], [0]] and scores.tolist() == [[9, 7, 0, 0], [0] * 4]
    assert boxes[0, :, 2].tolist() == [2, 3, 0, 0] and not boxes[1].any()


def test_faster_rcnn_matches_torchvision():
    source = resolve(small_rcnn()).source
    (found,) = TorchBackend(source, None).detect([Frame.of(scene(), source.preprocess())])
    assert_matches(source.detect(scene()), found, source.postprocess())
    assert source.family == "faster_rcnn" and found.masks is None


@pytest.mark.parametrize("backend", ["onnxruntime", "interpreter"])
def test_keypoint_rcnn_matches_torchvision(builtin_bundle, backend):
    bundle = builtin_bundle("keypoints")
    report = deploycc.verify(bundle, SCENES[: 4 if backend == "onnxruntime" else 1], backend=backend)
    assert report.matches and report.matched >= 2 and report.min_mask_iou == 1, report


def test_keypoint_rcnn_builds(builtin_bundle, tmp_path):
    bundle = shutil.copytree(builtin_bundle("keypoints"), tmp_path / "bundle")
    deploycc.build_engine(bundle, sm=[86])
    assert deploycc.load(bundle, "onnxruntime").bundle.manifest.engines["fp16"].plugins == 5


def test_keypoints_that_moved_are_a_mismatch_unless_one_had_a_tie():
    source = resolve(small_rcnn(keypoints=8)).source
    expected = source.detect(scene())

    def compared(change):
        actual = source.detect(scene())
        actual.keypoints[0] += np.array(change, np.float32)
        found = compare(expected, actual, source.postprocess(), TOLERANCES["fp32"])
        return found.unmatched, found.left_out

    assert compared([1, 0, 0]) == (1, 0)
    assert compared([[1, 0, 0]] + [[0, 0, 0]] * 7) == (0, 1)
    assert compared([[1, 0, 0.1]] + [[0, 0, 0]] * 7) == (1, 0)


@pytest.mark.parametrize(("probability", "outcome"), [(0.4995, (0, 1)), (0.49, (1, 0))])
def test_a_small_mask_may_differ_only_in_pixels_on_the_threshold(monkeypatch, probability, outcome):
    source, soft = resolve("maskrcnn-tiny").source, torch.zeros(1, 1, 9, 9)
    soft[..., :4, :4], soft[..., 4, 0] = 1, probability
    result = {"boxes": torch.tensor([[0.0, 0, 4, 5]]), "scores": torch.ones(1), "labels": torch.ones(1), "masks": soft}
    monkeypatch.setattr(source, "_run", lambda _image: result)
    image, limits = np.zeros((9, 9, 3), np.uint8), (source.postprocess(), TOLERANCES["fp32"])
    expected = source.detect(image)
    actual = Detections.from_masks(expected.boxes, expected.scores, expected.labels, soft[:, 0].numpy() > 0.1)
    comparison = compare_with_source(expected, actual, source.near_misses(image, 1e-3), *limits)
    assert (comparison.unmatched, comparison.left_out, comparison.matched) == (*outcome, 0)
