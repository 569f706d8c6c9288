import math

import pytest
import torch
from torch.nn import functional

from bench.cases import assert_same
from deploycc.ops.panoptic_merge import PanopticMerge
from tests.support.forms import all_forms

THINGS = 2  # Classes 0 and 1. Classes 2 and 3 are stuff, and 4 is void.


def merge(**changes):
    settings = {"stride": 4, "class_threshold": 0.7, "pixel_threshold": 0.4, "thing_area": 0, "stuff_area": 0}
    return PanopticMerge(things=THINGS, **settings | changes)


def slots(*predictions):
    """Class logits for (class, probability) pairs. Void has the rest."""
    logits = torch.full((1, len(predictions), 5), -200.0)
    for row, (kind, probability) in zip(logits[0], predictions, strict=True):
        row[kind], row[-1] = math.log(probability), math.log(1 - probability)
    return logits


def strip(*masks):
    """Mask logits one row high, from each slot's values."""
    return torch.tensor(masks, dtype=torch.float32).T[None, None].contiguous()


def random_inputs(seed, batch, k, h, w):
    """Smooth masks, so that there are cells inside segments as well as on their boundaries."""
    generator = torch.Generator().manual_seed(seed)
    coarse = 4 * torch.randn(batch, k, 3, 3, generator=generator)
    masks = functional.interpolate(coarse, (h, w), mode="bicubic") + 0.3 * torch.randn(k, h, w, generator=generator)
    return [3 * torch.randn(batch, k, 5, generator=generator), masks.permute(0, 2, 3, 1).contiguous()]


def test_a_boundary_falls_between_the_logits_and_a_tie_goes_to_the_earlier_slot(interpreter):
    # Upsampled, the first slot has 4 3 2 1 0 0 0 0 0 and the second 0 1 2 3 4 4 4 4 4.
    inputs = [slots((0, 0.8), (0, 0.9)), strip([4, 0, 0], [0, 4, 4])]
    count, boxes, scores, labels, segments = all_forms(interpreter, merge(), inputs)
    assert segments.tolist() == [[[2, 2, 2, 1, 1, 1, 1, 1, 1]]]
    assert (count.item(), labels.tolist(), boxes.tolist()) == (2, [[1, 1]], [[[3, 0, 9, 1], [0, 0, 3, 1]]])
    assert scores[0].tolist() == pytest.approx([0.9, 0.8])


def test_a_rejected_slot_voids_the_pixels_where_it_is_larger_but_takes_no_share_of_the_softmax(interpreter):
    inputs = [slots((0, 0.6), (1, 0.6), (1, 0.8)), strip([2, 1, 0.9], [0, 1, 0.9], [1, 1, 1])]
    *_, labels, segments = all_forms(interpreter, merge(stride=1), inputs)
    assert (labels.tolist(), segments.tolist()) == ([[2, 0, 0]], [[[0, 1, 1]]])


def test_a_pixel_needs_more_than_its_threshold_and_a_slot_only_as_much(interpreter):
    classes = torch.tensor([[[0.0, -200, -200, -200, 0]] * 2])  # Exactly 0.5.
    op = merge(stride=1, class_threshold=0.5, pixel_threshold=0.5)
    assert all_forms(interpreter, op, [classes, strip([1, 0, 0], [0, 0, 1])])[4].tolist() == [[[1, 0, 2]]]


@pytest.mark.parametrize(
    ("thing_area", "stuff_area", "expected"),
    [(2, 2, [1, 1, 2, 2, 0]), (1, 3, [0, 0, 1, 1, 2]), (3, 2, [1, 1, 0, 0, 0])],
)
def test_stuff_merges_before_its_area_is_tested_and_things_do_not(interpreter, thing_area, stuff_area, expected):
    classes = slots((2, 0.75), (2, 0.95), (0, 0.9), (0, 0.8))
    masks = strip([9, 0, 0, 0, 0], [0, 9, 0, 0, 0], [0, 0, 9, 9, 0], [0, 0, 0, 0, 9])
    op = merge(stride=1, thing_area=thing_area, stuff_area=stuff_area)
    count, _, scores, _, segments = all_forms(interpreter, op, [classes, masks])
    assert (segments.flatten().tolist(), count.item()) == (expected, max(expected))
    assert scores[0, 0].item() == pytest.approx(0.95 if stuff_area == 2 else 0.9)


@pytest.mark.parametrize("pixel_threshold", [0, 0.4])
def test_with_no_accepted_slot_everything_is_void(interpreter, pixel_threshold):
    inputs = [slots((0, 0.6), (2, 0.1), (1, 0.5)), strip([1, 2], [3, 4], [0, 0])]
    assert not any(output.any() for output in all_forms(interpreter, merge(pixel_threshold=pixel_threshold), inputs))


@pytest.mark.parametrize(("k", "h", "w", "stride"), [(24, 18, 19, 4), (128, 6, 7, 4), (13, 20, 9, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_every_form_agrees_on_random_masks(interpreter, k, h, w, stride, dtype):
    inputs = [tensor.to(dtype) for tensor in random_inputs(k, 2, k, h, w)]
    op = merge(stride=stride, class_threshold=0.6, thing_area=6, stuff_area=20)
    outputs = count, _, scores, _, segments = all_forms(interpreter, op, inputs)
    assert count.min() >= 2 and (segments == 0).any()
    assert (scores.diff() <= 0).all()
    assert_same(op(*(tensor[1:] for tensor in inputs)), [output[1:] for output in outputs])


def test_the_upsampling_is_bilinear_with_aligned_corners():
    classes, masks = random_inputs(0, 1, 12, 7, 9)
    large = functional.interpolate(masks.permute(0, 3, 1, 2), (25, 33), mode="bilinear", align_corners=True)
    assert_same(merge()(classes, masks), merge(stride=1)(classes, large.permute(0, 2, 3, 1)))
