import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.cases import assert_same, box_nms_case
from bench.gpu.plans import plan_for
from deploycc import InputError
from deploycc.ops import BoxCoding, BoxNms
from tests.support.forms import all_forms, run_kernels
from tests.support.models import tiny_model


def torchvision_detections(op, logits, deltas, rois, _count, sizes):
    heads = tiny_model().roi_heads
    heads.score_thresh, heads.nms_thresh, heads.detections_per_img = (
        op.score_threshold,
        op.iou_threshold,
        op.max_detections,
    )
    return [part[0] for part in heads.postprocess_detections(logits[0], deltas[0], [rois[0]], sizes[:1].tolist())]


def assert_equals_torchvision(op, inputs, results):
    count, boxes, scores, labels = (result[0] for result in results)
    assert_same([boxes[:count], scores[:count], labels[:count].long()], torchvision_detections(op, *inputs))


def one_class(boxes, label, dtype=torch.float32, **options):
    """Boxes of one class, best first."""
    op = BoxNms(**{"score_threshold": 0.05, "iou_threshold": 0.5, "max_detections": 4, **options})
    logits = torch.zeros(1, len(boxes), label + 1)
    logits[0, :, label] = 9 - torch.arange(len(boxes))
    count, sizes = torch.tensor([[len(boxes)]]).int(), torch.tensor([[800, 800]]).int()
    return op, [
        logits.to(dtype),
        logits.repeat(1, 1, 4).to(dtype) * 0,
        torch.tensor([boxes]).float(),
        count,
        sizes,
    ]


@settings(max_examples=16)
@given(
    seed=st.integers(0, 999),
    rois=st.sampled_from([1, 30, 150]),
    classes=st.sampled_from([2, 3, 9]),
    score_threshold=st.sampled_from([0, 0.05, 0.9]),
    iou_threshold=st.sampled_from([0, 0.3, 0.5, 1]),
    max_detections=st.sampled_from([1, 7, 40]),
    shift_up_to=st.sampled_from([0, 100]),
    first_label=st.integers(0, 1),
    coding=st.sampled_from([BoxCoding(), BoxCoding(min_growth=-0.5, min_side=0)]),
    dtype=st.sampled_from([torch.float32, torch.float16]),
)
def test_every_form_equals_the_reference(interpreter, seed, **options):
    all_forms(interpreter, *box_nms_case(seed, **options))


def test_more_classes_than_one_merge_step_holds(interpreter):
    all_forms(interpreter, *box_nms_case(0, rois=3, classes=140, batch=1, max_detections=8))


def test_thirty_thousand_candidates_give_torchvisions_detections(interpreter):
    op, inputs = box_nms_case(0, rois=3000, classes=11, batch=1, sharpness=0.1)
    assert (inputs[0].softmax(2)[..., 1:] > op.score_threshold).sum() == 30_000
    assert_equals_torchvision(op, inputs, all_forms(interpreter, op, inputs))


def test_iou_does_not_overflow_in_fp16(interpreter):
    case = one_class([[0, 0, 400, 400], [10, 10, 410, 410]], 79, torch.float16)
    count, boxes, _, labels = all_forms(interpreter, *case)
    assert (count.item(), labels[0, 0].item(), boxes[0, 0].tolist()) == (1, 79, [0, 0, 400, 400])


@pytest.mark.parametrize(("width", "threshold", "kept"), [(5, 0.5, 2), (3, 0.3, 1), (7, 0.7, 2)])
def test_an_iou_exactly_on_the_threshold_falls_as_in_torchvision(interpreter, width, threshold, kept):
    op, inputs = one_class([[0, 0, 10, 10], [0, 0, width, 10]], 1, iou_threshold=threshold)
    results = all_forms(interpreter, op, inputs)
    assert results[0].item() == kept
    assert_equals_torchvision(op, inputs, results)


def test_torchvisions_class_shift_decides_an_overlap_near_the_threshold(interpreter):
    boxes = [[700, 700, 710, 710], [700, 700, 705.001, 710]]
    assert all_forms(interpreter, *one_class(boxes, 90))[0].item() == 1
    op, inputs = one_class(boxes, 90, shift_up_to=1000)
    results = all_forms(interpreter, op, inputs)
    assert results[0].item() == 2
    assert_equals_torchvision(op, inputs, results)


def test_nan_infinity_and_wild_counts_are_harmless(interpreter):
    op, inputs = box_nms_case(0, rois=40, classes=3, batch=3, max_detections=10)
    for tensor in inputs[:3]:
        tensor.view(-1)[::23], tensor.view(-1)[5::31] = math.nan, math.inf
    inputs[3][1:, 0] = torch.tensor([-5, 2**31 - 1])
    expected = op(*inputs)
    assert expected[0].flatten().tolist() == [10, 0, 10]
    assert_same(run_kernels(interpreter, op, inputs), expected)


def test_too_many_proposals_are_refused():
    with pytest.raises(InputError, match="at most 8192 proposals"):
        plan_for(*box_nms_case(0, rois=8193, classes=2, batch=1))
