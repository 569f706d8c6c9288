import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork

from bench.cases import assert_same, proposals_case
from deploycc import InputError
from deploycc.ops import Proposals
from deploycc.sources.torchvision_layers import proposals
from tests.support.forms import all_forms, run_body, run_kernels


def one_level(logits, k, anchor=(0, 0, 1, 1), iou_threshold=0.7):
    """Anchors one pixel apart with no deltas, so that a box says which anchor it is."""
    op = Proposals(cell_anchors=[[anchor]], pre_nms_top_k=k, post_nms_top_k=k, iou_threshold=iou_threshold)
    head = torch.cat([logits[None], torch.zeros(4, *logits.shape)])[None]
    return op, [torch.zeros(1, 3, *logits.shape), torch.tensor([[2000, 2000]], dtype=torch.int32), head]


@settings(max_examples=10)
@given(
    seed=st.integers(0, 999),
    canvas=st.tuples(st.integers(17, 100), st.integers(17, 100)),
    levels=st.integers(1, 3),
    ratios=st.sampled_from([(1,), (0.5, 1, 2)]),
    pre_nms_top_k=st.sampled_from([1, 33, 100]),
    post_nms_top_k=st.sampled_from([1, 20, 400]),
    iou_threshold=st.sampled_from([0.3, 0.7]),
    min_score=st.sampled_from([0, 0.6]),
    strides=st.sampled_from([(), (4, 7, 16)]),
    distinct_logits=st.sampled_from([0, 3]),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    variant=st.integers(0, 1),
)
def test_every_form_equals_the_reference(interpreter, seed, variant, **options):
    all_forms(interpreter, *proposals_case(seed, **options), [variant])


def test_reference_equals_torchvision():
    """On a canvas whose coarsest map does not divide it, and with images smaller than the canvas."""
    _, (canvas, sizes, *heads) = proposals_case(0, canvas=(160, 224), pre_nms_top_k=1, post_nms_top_k=1)
    rpn = RegionProposalNetwork(
        AnchorGenerator(((32,), (64,), (128,), (256,), (512,)), ((0.5, 1.0, 2.0),) * 5),
        lambda maps: ([head[:, :3] for head in maps], [head[:, 3:] for head in maps]),
        *(0.7, 0.3, 256, 0.5, {"testing": 500}, {"testing": 300}, 0.7),
    ).eval()
    expected, _ = rpn(ImageList(canvas, sizes.tolist()), dict(enumerate(heads)))
    count, boxes, _ = proposals(rpn)(canvas, sizes, *heads)
    for image, wanted in enumerate(expected):
        assert torch.equal(boxes[image, : count[image]], wanted)


def test_logits_sort_by_value_and_ties_by_index(interpreter):
    _, boxes, logits = all_forms(interpreter, *one_level(torch.tensor([[-3, 4, -0.5, 0.0, -0.0, 4]]), 6))
    assert logits[0].tolist() == [4, 4, 0, 0, -0.5, -3]
    assert boxes[0, :, 0].tolist() == [1, 5, 3, 4, 2, 0]


def test_k_above_the_input_gives_every_row(interpreter):
    count, _, _ = all_forms(interpreter, *one_level(torch.randn(19, 45, generator=torch.manual_seed(0)), 1000))
    assert count.item() == 855


@pytest.mark.parametrize("k", [3841, 6000])
def test_top_k_above_tensorrts_limit(interpreter, k):
    """The GPU suite runs the kernels on these. Interpreting them takes a minute."""
    logits = torch.randn(400, 500, generator=torch.manual_seed(0))
    op, inputs = one_level(logits, k)
    _, _, best = all_forms(interpreter, op, inputs, variants=[], static=False)
    assert torch.equal(best[0], logits.flatten().topk(k).values)
    with pytest.raises(InputError, match="at most 3840"):
        run_body(op, inputs, static=True)


def test_the_worst_case_for_the_floor_is_still_exact(interpreter):
    """Every good anchor falls in the same few groups, so far more than K reach the floor."""
    logits = torch.rand(40, 256, generator=torch.manual_seed(0))
    logits[:, :19] += 5
    all_forms(interpreter, *one_level(logits, 20))


def test_a_chain_of_suppressions_across_blocks(interpreter):
    """Each box overlaps only its neighbours enough, so every second one survives."""
    op, inputs = one_level(-torch.arange(300.0)[None] / 100, 300, anchor=(0, 0, 4, 4), iou_threshold=0.5)
    count, boxes, _ = all_forms(interpreter, op, inputs)
    assert boxes[0, : count.item(), 0].tolist() == list(range(0, 300, 2))


def test_nan_and_infinity_are_dropped_as_in_the_reference(interpreter):
    op, inputs = proposals_case(0, canvas=(32, 48), levels=2, pre_nms_top_k=60, post_nms_top_k=50)
    for head in inputs[2:]:
        head.view(-1)[::13], head.view(-1)[5::17], head.view(-1)[3::29] = math.nan, math.inf, -math.inf
    expected = op(*inputs)
    assert expected[0].min() > 0 and expected[1].isfinite().all()
    assert_same(run_kernels(interpreter, op, inputs), expected)
