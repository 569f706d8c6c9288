"""The two plugins of FCOS and PolarMask."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import batched_nms

from bench.cases import class_nms_case, keypoints_case, top_k_case
from tests.support.forms import all_forms


@settings(max_examples=4)
@given(seed=st.integers(0, 999), k=st.integers(1, 40), distinct=st.sampled_from([0, 3]))
def test_top_k_of_each_level(interpreter, seed, k, distinct):
    op, levels = top_k_case(seed, lengths=(1500, 17), k=k, distinct=distinct)
    values, indices = all_forms(interpreter, op, levels)
    assert torch.equal(values[:, :k], levels[0].topk(k).values)
    real = values.isfinite()
    assert real.sum() == 2 * (k + min(k, 17))
    assert torch.equal(torch.cat(levels, 1).gather(1, indices.long())[real], values[real])


@settings(max_examples=5)
@given(seed=st.integers(0, 999), rows=st.integers(1, 60), share=st.sampled_from([0.5, 0]), k=st.integers(1, 30))
def test_class_nms_equals_torchvision(interpreter, seed, rows, share, k):
    op, (boxes, scores) = class_nms_case(seed, rows=rows, classes=3, share=share, max_detections=k)
    count, kept, _, labels = (output[0] for output in all_forms(interpreter, op, [boxes, scores]))
    row, label = torch.where(scores[0] > 0)
    best = batched_nms(boxes[0, row], scores[0, row, label], label, op.iou_threshold)[:k]
    assert kept[:count].tolist() == row[best].tolist() and labels[:count].tolist() == label[best].tolist()


def test_class_nms_holds_all_the_rows_of_a_crowded_class_and_only_the_candidates_of_another(interpreter):
    op, (boxes, scores) = class_nms_case(0, rows=1500, classes=3, share=1, batch=1, max_detections=12)
    scores = (scores * 8).ceil() / 8  # Ties.
    scores[0, 1024:, 1], scores[0, :, 2] = 0, 0
    assert set(all_forms(interpreter, op, [boxes, scores], static=False)[3][0].tolist()) == {0, 1}


@pytest.mark.parametrize(("side", "dtype"), [(9, torch.float32), (56, torch.float16)])
def test_keypoints_equal_torchvisions(interpreter, side, dtype):
    op, inputs = keypoints_case(0, rows=4, joints=2, side=side, canvas=(60, 90), dtype=dtype)
    inputs[1][1] = torch.tensor([3.2, 0.4, 90.5, 300.1])  # Several tiles, and more than one for a band.
    (points,) = all_forms(interpreter, op, inputs, static=False)
    assert points[:3].all() and not points[3].any()
