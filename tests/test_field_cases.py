"""Faults that people hit with other exporters, where no op's or command's own test has the case."""

import math

import cv2
import numpy as np
import torch

import deploycc
from bench.faults import memory_over_calls
from deploycc.bundle.store import Bundle
from deploycc.engine.tensors import output_specs
from deploycc.ops.mask_makers import DynamicMasks
from deploycc.ops.mask_nms import MaskNms, MaskSelection
from deploycc.plans.builder import Spec
from deploycc.sources.resolve import resolve
from tests.support.kept import BUNDLE
from tests.support.models import scene
from tests.support.recorded import recording, save


def test_a_bgr_trunk_sees_what_mmdetection_feeds_it_padding_included(tmp_path):
    """The swap is folded into the first layer's weights, so that layer's result is compared."""
    config, state, _ = recording("fcos")
    source = resolve(save(tmp_path / "model.pth", state, config)).source
    source.override(min_size=40, max_size=64)
    image = np.zeros((80, 100, 3), np.uint8)
    image[:, :50, 0] = image[:, 50:, 2] = 255
    fed = torch.zeros(1, 3, 64, 64)
    normalised = cv2.resize(image[..., ::-1], (50, 40)) - np.float32(config["model"]["data_preprocessor"]["mean"])
    fed[0, :, :40, :50] = torch.from_numpy(normalised).permute(2, 0, 1)
    first = next(layer for layer in source.module.modules() if isinstance(layer, torch.nn.Conv2d))
    actual = first(torch.from_numpy(source.trace(image)["input"]))
    expected = torch.conv2d(fed, state["backbone.conv1.weight"], stride=2, padding=3)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


def test_solov2_at_800_by_1344_makes_no_mask_for_every_cell():
    cells = sum(grid * grid for grid in (40, 36, 24, 16, 12))
    op = MaskNms(maker=DynamicMasks(groups=(cells,)), selection=MaskSelection(), stride=4, side_multiple=8)
    shapes = [(1, cells, 80), (1, cells, 256), (1, 256, 200, 336)]
    plan = op.plan(*(Spec("float32", shape) for shape in shapes))
    held = plan.workspace({})[1] + sum(slot.nbytes({}) for slot in plan.outputs)
    assert held < cells * 200 * 336 * 4 / 5  # A mask for every cell is 1 GB.


def test_solov2s_memory_is_flat_over_repeated_calls(builtin_bundle):
    """Its masks alone are 0.7 MiB a call. `python -m bench.faults` makes 10,000 calls."""
    early, *_, late = memory_over_calls(deploycc.load(builtin_bundle("solov2-tiny"), "onnxruntime"), [scene()], 90, 3)
    assert late - early < 20


def test_mask_rcnn_returns_under_a_megabyte_an_image():
    manifest = Bundle.open(BUNDLE).manifest
    usual = manifest.postprocess.model_copy(update={"max_detections": 100, "mask_size": 28})
    specs = output_specs(manifest.model_copy(update={"postprocess": usual}), (800, 1344)).values()
    assert 100 * 28 * 28 < sum(np.dtype(kind).itemsize * math.prod(shape) for kind, shape in specs) < 1_000_000
