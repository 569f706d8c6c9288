import pytest
import torch

from bench.cases import assert_same, random_boxes
from deploycc.ops import OnnxNms
from deploycc.ops.onnx_nms import NO_LIMIT
from tests.support.forms import all_forms, run_kernels


def inputs(rows, classes=2, batch=2, real=NO_LIMIT, cap=NO_LIMIT, thresholds=(0.3,), centers=False):
    """Scores tie and go below zero. Some boxes are flipped, or have a negative size, and one is empty."""
    random = torch.Generator().manual_seed(rows)
    boxes = random_boxes(random, batch * rows, (64, 64)).round()
    boxes[::3] = boxes[::3].roll(2, 1)
    boxes[1:2] = 0
    if centers:
        boxes = torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], 1)
    scores = torch.randint(-20, 20, (batch, classes, rows), generator=random) / 20
    settings = [torch.tensor([real]).int(), torch.tensor([cap]), *(torch.tensor([each]) for each in thresholds)]
    return [boxes.reshape(batch, rows, 4), scores, *settings]


@pytest.mark.parametrize(
    ("op", "settings", "least"),
    [
        (OnnxNms(), {"rows": 450, "classes": 1, "batch": 1}, 257),
        (OnnxNms(limit=70), {"rows": 150, "cap": 70, "batch": 1}, 140),
        (OnnxNms(centers=True), {"rows": 70, "centers": True, "thresholds": (0.1, 0.25)}, 40),
        (OnnxNms(), {"rows": 40, "real": 9, "cap": 5, "thresholds": (0.0, -0.5)}, 10),
    ],
)
def test_the_kernels_and_the_reference_equal_onnx_runtime(interpreter, op, settings, least):
    _, count = all_forms(interpreter, op, inputs(**settings), static=False)
    assert count >= least


@pytest.mark.parametrize("settings", [{"cap": 0}, {"cap": -3}, {"real": 0}, {"thresholds": (0.5, 2.0)}])
def test_nothing_may_be_selected(interpreter, settings):
    selected, count = all_forms(interpreter, OnnxNms(), inputs(5, **settings), static=False)
    assert count == 0 and not selected.any()


def test_boxes_that_are_not_finite_overlap_nothing(interpreter):
    given = inputs(30, classes=1, batch=1)
    given[0][0, :6, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf]).repeat(2)
    selected, _ = all_forms(interpreter, OnnxNms(), given, static=False)
    assert {*range(6)} <= {*selected[:, 2].tolist()}


def test_a_list_longer_than_a_block_is_compacted(interpreter):
    given = inputs(4200, classes=1, batch=1, thresholds=(0.5, 0.9))
    assert_same(run_kernels(interpreter, OnnxNms(), given), OnnxNms()(*given))
