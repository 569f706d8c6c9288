import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import MultiScaleRoIAlign

from bench.cases import as_int8, assert_same, random_boxes, roi_align_case
from deploycc import InputError
from deploycc.ops import PyramidRoiAlign
from deploycc.sources.torchvision_layers import roi_branch
from tests.support.forms import all_forms, run_body, run_kernels

RAMP = (10 * torch.arange(6.0)[:, None] + torch.arange(6.0))[None, None]


def first_image(rois):
    return torch.zeros(len(rois), dtype=torch.int32)


@settings(max_examples=24)
@given(
    seed=st.integers(0, 999),
    channels=st.sampled_from([1, 5, 8, 20]),
    size=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    levels=st.integers(1, 4),
    samples=st.integers(0, 3),
    aligned=st.booleans(),
    mode=st.sampled_from(["average", "max", "corner_max", "pool", "mmcv_pool"]),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    variant=st.integers(0, 2),
)
def test_every_form_equals_the_reference(interpreter, seed, variant, **options):
    op, inputs = roi_align_case(seed, rois=6, canvas=(45, 70), **options)
    (pooled,) = all_forms(interpreter, op, inputs, [variant], static=op.samples > 0 and not op.pools_pixels)
    assert pooled.any() and not pooled[3].any()


@settings(max_examples=12)
@given(
    seed=st.integers(0, 999),
    channels=st.sampled_from([5, 32, 72]),
    mode=st.sampled_from(["average", "max"]),
    output_step=st.sampled_from([None, 0.01]),
    variant=st.integers(0, 2),
)
def test_int8_forms_equal_the_reference_and_follow_the_floats(interpreter, seed, output_step, variant, **options):
    case = roi_align_case(seed, rois=4, canvas=(45, 70), size=(3, 2), **options)
    (pooled,) = all_forms(interpreter, *as_int8(case, output_step), [variant])
    expected = case.op(*case.inputs)[0].clamp(-1.28, 1.27)
    torch.testing.assert_close((pooled.float() * (output_step or 1)).clamp(-1.28, 1.27), expected, rtol=0, atol=0.03)


@pytest.mark.parametrize("variant", range(3))
def test_full_width_features_span_several_tiles(interpreter, variant):
    op, inputs = roi_align_case(0, rois=2, channels=264, canvas=(64, 64), size=(14, 14), dtype=torch.float16)
    assert_same(run_kernels(interpreter, op, inputs, variant), op(*inputs))


@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize(("aligned", "row"), [(True, [8.25, 8.75, 9.25, 9.75]), (False, [13.75, 14.25, 14.75, 15.25])])
def test_half_pixel_convention(interpreter, aligned, row, samples):
    rois = torch.tensor([[1.0, 1, 3, 3], [2, 2, 2, 2], [-9, -9, -4, -4], [4, -3, 11, 2]])
    op = PyramidRoiAlign(size=(4, 4), scales=(1,), samples=samples, aligned=aligned)
    (pooled,) = all_forms(interpreter, op, [rois, first_image(rois), RAMP], range(3), static=samples > 0)
    assert pooled[0, 0, 0].tolist() == row
    assert not pooled[2].any()


def test_max_is_over_interpolated_samples(interpreter):
    rois = torch.tensor([[1.0, 1, 3, 3]])
    op = PyramidRoiAlign(size=(1, 1), scales=(1,), mode="max")
    assert all_forms(interpreter, op, [rois, first_image(rois), RAMP])[0].item() == 27.5  # At (2.5, 2.5).


def torchvision_pool(features):
    pool = MultiScaleRoIAlign([*features], 2, 2)
    pool(features, [torch.ones(1, 4)], [(512, 512)])
    return pool, roi_branch(pool, [*features]).pool


def test_level_boundaries_and_a_level_with_no_roi(interpreter):
    features = {str(level): torch.full((1, 1, 512 >> level, 512 >> level), float(level)) for level in range(2, 6)}
    _, op = torchvision_pool(features)
    for sides, levels in (([111, 112, 224, 448], [2, 3, 4, 5]), ([448, 20], [5, 2])):
        rois = torch.tensor([[0.0, 0, side, side] for side in sides])
        (pooled,) = all_forms(interpreter, op, [rois, first_image(rois), *features.values()])
        assert pooled[:, 0, 0, 0].tolist() == pytest.approx(levels)


def test_reference_equals_torchvision_down_to_the_last_bit_of_a_boundary():
    random = torch.Generator().manual_seed(0)
    features = {str(level): torch.randn(1, 2, 512 >> level, 512 >> level, generator=random) for level in range(2, 6)}
    pool, op = torchvision_pool(features)
    near = [[0, 0, side, side - step * 2e-5] for side in (112, 224, 448) for step in range(60)]
    rois = torch.cat([random_boxes(random, 200, (512, 512)), torch.tensor(near)])
    assert torch.equal(op(rois, first_image(rois), *features.values())[0], pool(features, [rois], [(512, 512)]))


@pytest.mark.parametrize("samples", [0, 2])
def test_wild_boxes_and_indices_are_harmless(interpreter, samples):
    rois = torch.tensor([[math.nan, 0, 3, 3], [0, 0, math.inf, 3], [1, 1, 3, 3], [1, 1, 3, 3], [-1e9, 1, 1e9, 3]])
    index = torch.tensor([0, 0, 7, -(2**31), 0], dtype=torch.int32)
    op = PyramidRoiAlign(size=(2, 2), scales=(1,), samples=samples)
    (pooled,) = run_kernels(interpreter, op, [rois, index, RAMP])
    assert not pooled[:4].any() and pooled.isfinite().all()


@pytest.mark.parametrize("mode", ["average", "max"])
def test_adaptive_sampling_is_exact_for_a_box_far_larger_than_the_map(interpreter, mode):
    rois = torch.tensor([[-70.3, -1, 61.2, 4]])
    op = PyramidRoiAlign(size=(1, 2), scales=(1,), samples=0, aligned=True, mode=mode)
    inputs = [rois, first_image(rois), RAMP - 70]
    assert_same(run_kernels(interpreter, op, inputs), op(*inputs))


def test_adaptive_sampling_has_no_static_form():
    op, inputs = roi_align_case(0, rois=1, channels=1, canvas=(8, 8), size=(1, 1), samples=0)
    with pytest.raises(InputError, match="adaptive sampling"):
        run_body(op, inputs, static=True)


@pytest.mark.parametrize(("mode", "bins"), [("pool", [[22, 23], [32, 33]]), ("mmcv_pool", [[22, 24], [32, 34]])])
def test_the_bins_of_roi_pool(interpreter, mode, bins):
    """Caffe rounds the box to columns 1 to 3. mmcv spans 0.75 to 4.25, and 0.5 to 3.75 down."""
    rois = torch.tensor([[1.5, 1, 7.5 if mode == "mmcv_pool" else 6, 6.5], [20, 20, 30, 30]])
    op = PyramidRoiAlign(size=(2, 2), scales=(0.5,), mode=mode)
    (pooled,) = all_forms(interpreter, op, [rois, first_image(rois), RAMP], range(3), static=False)
    assert pooled[0, 0].tolist() == bins and not pooled[1].any()
