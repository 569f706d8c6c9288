import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.cases import assert_same, mask_nms_case
from deploycc import InputError
from deploycc.ops import MaskNms
from deploycc.ops.mask_nms import MaskSelection
from tests.support.forms import all_forms, run_body, run_kernels

SMALL = {"grids": (4, 3, 2), "size": (13, 23), "classes": 3, "pre_nms_top_k": 10, "max_detections": 6}


def strips(*spans, size=(2, 10)):
    """Masks that cover these columns."""
    masks = torch.zeros(1, len(spans), *size)
    for mask, (start, stop) in zip(masks[0], spans, strict=True):
        mask[:, start:stop] = 1
    return masks


def run(interpreter, scores, masks, **selection):
    op = MaskNms(selection=MaskSelection(**{"pre_nms_top_k": 8, "max_detections": 4, **selection}))
    count, *outputs = all_forms(interpreter, op, [torch.tensor([scores]), masks], static=False)
    return [output[0, : int(count)] for output in outputs]


@pytest.mark.parametrize(
    ("kind", "method", "dtype"),
    [
        ("given", "greedy", torch.float16),
        ("product", "linear", torch.float32),
        ("dynamic", "gaussian", torch.float16),
        ("levels", "gaussian", torch.float32),
    ],
)
@settings(max_examples=2)
@given(seed=st.integers(0, 999))
def test_every_form_agrees(interpreter, kind, method, dtype, seed):
    case = mask_nms_case(seed, kind, **SMALL, share=0.3, method=method, dtype=dtype)
    assert all_forms(interpreter, *case, static=False)[0].min() > 0


@pytest.mark.parametrize("method", ["gaussian", "greedy"])
def test_a_crowd_larger_than_every_tile(interpreter, method):
    crowd = {"pre_nms_top_k": 70, "max_detections": 40, "min_score": 0, "iou_threshold": 0.95}
    case = mask_nms_case(0, "given", grids=(9,), size=(9, 31), classes=2, share=0.9, batch=1, method=method, **crowd)
    assert all_forms(interpreter, *case, static=False)[0] == 40


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        # The IoUs are 1/2 between neighbours, and 1/5 between the first and the last.
        ("gaussian", [0.9, 0.8 * math.exp(-2 / 4), 0.7 * math.exp(-2 / 25)]),
        ("linear", [0.9, 0.8 / 2, 0.7 * 0.8]),
        ("greedy", [0.9, 0.7]),
    ],
)
def test_scores_worked_out_by_hand(interpreter, method, expected):
    masks = strips((0, 6), (2, 8), (4, 10))
    _, scores, _, _ = run(interpreter, [[0.9], [0.8], [0.7]], masks, method=method, iou_threshold=0.4)
    assert scores.tolist() == pytest.approx(sorted(expected, reverse=True))


def test_classes_do_not_suppress_each_other_and_maskness_orders(interpreter):
    masks = strips((1, 4), (1, 4)) * torch.tensor([0.6, 1.0])[:, None, None]
    boxes, scores, labels, _ = run(interpreter, [[0.9, 0], [0, 0.8]], masks)
    assert scores.tolist() == pytest.approx([0.8, 0.54]) and labels.tolist() == [1, 0]
    assert boxes.tolist() == [[1, 0, 4, 2]] * 2


@pytest.mark.parametrize(("method", "copy"), [("gaussian", [0.5 * math.exp(-2)] * 2), ("linear", [])])
def test_equal_large_masks_have_an_iou_of_exactly_one_in_fp16(interpreter, method, copy):
    masks = torch.ones(1, 3, 300, 300).half()
    _, scores, _, _ = run(interpreter, [[1.0], [0.5], [0.5]], masks[..., : 300 if copy else 4], method=method)
    assert scores.tolist() == pytest.approx([1, *copy])


def test_a_mask_needs_more_pixels_than_its_limit(interpreter):
    op = MaskNms(min_areas=((1, 8), (1, 7)), selection=MaskSelection(pre_nms_top_k=4, max_detections=2))
    count, boxes, *_ = all_forms(interpreter, op, [torch.ones(1, 2, 1), strips((0, 4), (5, 9))], static=False)
    assert count == 1 and boxes[0, 0].tolist() == [5, 0, 9, 2]


@pytest.mark.parametrize("kind", ["product", "levels"])
def test_an_image_with_no_candidate_beside_one_with_some(interpreter, kind):
    op, inputs = mask_nms_case(0, kind, **SMALL, share=0.3)
    inputs[0][0] = 0
    outputs = all_forms(interpreter, op, inputs, static=False)
    assert not any(output[0].any() for output in outputs) and outputs[0][1] > 0


def test_wild_values_stay_in_range(interpreter):
    op, (scores, masks) = mask_nms_case(0, "given", **SMALL, share=0.5)
    clean = op(scores[1:], masks[1:])
    scores[0, ::2], masks[0, ::3], masks[0, 1::3] = torch.nan, torch.nan, torch.inf
    outputs = run_kernels(interpreter, op, [scores, masks])
    assert 0 <= outputs[0][0] <= 6
    assert_same([output[1:] for output in outputs], clean)


def test_it_is_refused_without_plugins():
    with pytest.raises(InputError, match="candidates alone"):
        run_body(*mask_nms_case(0, "given", **SMALL), static=True)
