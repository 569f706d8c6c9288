"""Resizing and pasting: NumPy against each framework's own steps, and the kernels against both."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.models.detection.transform import resize_boxes
from torchvision.ops import masks_to_boxes

from bench.cases import form_case, mask_nms_case, random_boxes
from deploycc.bundle.manifest import Postprocess
from deploycc.data.detections import Detections
from deploycc.forms import form_of
from deploycc.forms.plans import place_by_plans
from deploycc.ops.resize_pad import resize_pad, resize_parameters, resize_plan

SIDES = st.tuples(st.integers(1, 24), st.integers(1, 700))


def check_resize(interpreter, image, size):
    canvas = (size[0] + 2, size[1] + 5)
    expected = torch.zeros(3, *canvas)
    planes = torch.from_numpy(image).permute(2, 0, 1)[None].float()
    expected[:, : size[0], : size[1]] = torch.nn.functional.interpolate(planes, size, mode="bilinear")[0]
    kernel, image_size, source_size = interpreter.run(
        resize_plan(), [image.reshape(len(image), -1)], **resize_parameters(image, size, canvas)
    )
    assert image_size.tolist() == [*size] and source_size.tolist() == [*image.shape[:2]]
    for actual in (resize_pad(image, size, canvas), kernel):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=0.02)  # In grey levels.


@settings(max_examples=10)
@given(seed=st.integers(0, 999), source=SIDES, size=SIDES)
def test_resize_equals_pytorch(interpreter, seed, source, size):
    check_resize(interpreter, np.random.default_rng(seed).integers(0, 256, (*source, 3), np.uint8), size)


def test_a_shrunk_checkerboard_is_not_antialiased(interpreter):
    check_resize(interpreter, (np.indices((48, 120, 3))[:2].sum(0) % 2 * 255).astype(np.uint8), (20, 50))


def test_the_kernel_takes_bgr_and_padded_rows(interpreter):
    image = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    rows = np.pad(image[..., ::-1].reshape(5, -1), ((0, 0), (0, 11)), constant_values=255)
    parameters = resize_parameters(image, (4, 9), (4, 9)) | {"bgr": 1}
    actual, *_ = interpreter.run(resize_plan(), [rows], **parameters)
    np.testing.assert_allclose(actual, resize_pad(image, (4, 9), (4, 9)), atol=1e-3)


def form_for(name, k, **settings):
    return form_of(Postprocess(score_threshold=0, max_detections=k, form=name, **settings))


def both_ways(interpreter, form, count, boxes, shapes, size, source):
    """What the kernels and the host make of one image's outputs."""
    outputs = {"count": np.array([count], np.int32), "boxes": boxes, form.output: shapes}
    ways = place_by_plans(interpreter.run, form, outputs, size, source), form.place(boxes[:count], shapes, size, source)
    return [Detections.from_placed(placed, np.ones(count), np.ones(count), source) for placed in ways]


def paste_with_kernels(interpreter, count, boxes, masks, size, source):
    form = form_for("box_masks", len(masks), mask_size=masks.shape[1])
    outputs = {"count": np.array([count], np.int32), "boxes": boxes, "masks": masks}
    placed = place_by_plans(interpreter.run, form, outputs, size, source)
    return placed, sum(crop.strides[0] * len(crop) for crop in placed.crops if crop.size)


def check_paste(interpreter, count, boxes, masks, size, source):
    placed = resize_boxes(boxes[:count], size, source)
    expected = paste_masks_in_image(masks[:count, None], placed, source)[:, 0].numpy()
    kernels, crop_bytes = paste_with_kernels(interpreter, count, boxes.numpy(), masks.numpy(), size, source)
    for actual, windows, crops, _ in (
        kernels,
        form_for("box_masks", 1).place(boxes[:count].numpy(), masks.numpy(), size, source),
    ):
        np.testing.assert_array_equal(actual, placed)
        pasted = Detections(actual, np.ones(count), np.ones(count), windows, crops, source).masks
        assert not ((pasted != (expected > 0.5)) & (np.abs(expected - 0.5) > 1e-5)).any()
    return expected > 0.5, crop_bytes


@settings(max_examples=10)
@given(
    seed=st.integers(0, 999),
    count=st.integers(0, 5),
    m=st.sampled_from([7, 28]),
    source=st.tuples(*[st.integers(3, 150)] * 2),
)
def test_paste_equals_torchvision(interpreter, seed, count, m, source):
    random = torch.Generator().manual_seed(seed)
    boxes = random_boxes(random, 5, (40, 60))
    check_paste(interpreter, count, boxes, torch.rand(5, m, m, generator=random), (40, 60), source)


def test_an_l_shape_keeps_its_place_and_its_sides(interpreter):
    masks = torch.zeros(2, 28, 28)
    masks[:, :, :8] = masks[:, 20:] = 1
    boxes = torch.tensor([[10.3, 20.7, 110.9, 60.2], [430.5, -12.25, 520.5, 70.5]])
    pasted, _ = check_paste(interpreter, 2, boxes, masks, (150, 500), (300, 1000))
    assert pasted[0, 50, 30] and pasted[0, 115, 210] and not pasted[0, 50, 210]


def test_only_real_detections_are_pasted_and_only_inside_their_boxes(interpreter):
    boxes = torch.tensor([[100.0, 100, 130, 150]]).repeat(100, 1)
    pasted, crop_bytes = check_paste(interpreter, 3, boxes, torch.ones(100, 28, 28), (500, 1200), (1000, 2400))
    assert pasted.sum() < crop_bytes < 1.5 * pasted.sum()


@pytest.mark.parametrize("wild", [np.nan, np.inf, -1e30])
def test_wild_boxes_paste_nothing(interpreter, wild):
    boxes = np.array([[wild, 0, 5, 5], [0, 0, 5, wild]], np.float32)
    _, crop_bytes = paste_with_kernels(interpreter, 2, boxes, np.ones((2, 4, 4), np.float32), (9, 9), (9, 9))
    assert crop_bytes == 0


@settings(max_examples=12)
@given(seed=st.integers(0, 999), source=SIDES, size=SIDES)
@example(seed=0, source=(20, 600), size=(10, 300))  # OpenCV has a path of its own for exact halving.
def test_the_opencv_kernel_gives_opencvs_bytes(interpreter, seed, source, size):
    image = np.random.default_rng(seed).integers(0, 256, (*source, 3), np.uint8)
    rows, parameters = image.reshape(len(image), -1), resize_parameters(image, size, size)
    actual = interpreter.run(resize_plan("opencv"), [rows], **parameters)[0]
    np.testing.assert_array_equal(actual, cv2.resize(image, size[::-1]).transpose(2, 0, 1))


@pytest.mark.parametrize(("source", "size"), [((7, 90), (13, 41)), ((20, 9), (6, 70)), ((1, 5), (3, 1))])
def test_resize_with_aligned_corners(interpreter, source, size):
    image = np.random.default_rng(0).integers(0, 256, (*source, 3), np.uint8)
    planes = torch.from_numpy(image).permute(2, 0, 1)[None].float()
    expected = torch.nn.functional.interpolate(planes, size, mode="bilinear", align_corners=True)[0]
    rows, parameters = image.reshape(len(image), -1), resize_parameters(image, size, size)
    kernel = interpreter.run(resize_plan("corners"), [rows], **parameters)[0]
    for actual in (kernel, resize_pad(image, size, size, "corners")):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=0.02)


SOURCES = st.tuples(st.integers(2, 130), st.integers(2, 130))


@settings(max_examples=8)
@given(seed=st.integers(0, 999), source=SOURCES, size=st.tuples(st.integers(17, 32), st.integers(33, 64)))
def test_map_masks_are_resized_twice_and_boxed_tightly(interpreter, seed, source, size):
    case = mask_nms_case(seed, "given", grids=(3,), size=(8, 16), classes=2, share=0.4, batch=1, max_detections=4)
    count, boxes, _, _, masks = (tensor[0] for tensor in case.op(*case.inputs))
    on_canvas = torch.nn.functional.interpolate(masks[None], scale_factor=4, mode="bilinear")
    soft = torch.nn.functional.interpolate(on_canvas[..., : size[0], : size[1]], source, mode="bilinear")[0, :count]
    form = form_for("map_masks", 4, mask_stride=4)
    for found in both_ways(interpreter, form, int(count), boxes.numpy(), masks.numpy(), size, source):
        assert not ((found.masks != (soft > 0.5).numpy()) & ((soft - 0.5).abs() > 1e-5).numpy()).any()
        seen = found.masks.any((1, 2))
        np.testing.assert_array_equal(
            found.boxes[seen], masks_to_boxes(torch.from_numpy(found.masks[seen])) + torch.tensor([0, 0, 1, 1])
        )


@settings(max_examples=8)
@given(source=SOURCES, size=st.tuples(st.integers(2, 17), st.integers(2, 17)))
def test_segments_are_resized_by_nearest_with_aligned_corners(interpreter, source, size):
    segments, boxes = np.zeros((17, 17), np.int32), np.array([[0, 0, 9, 5], [3, 5, 17, 12], [15, 15, 17, 17]])
    for number, (x1, y1, x2, y2) in enumerate(boxes, 1):
        segments[y1:y2, x1:x2] = number
    rows, columns = (
        (np.arange(n, dtype=np.float32) * np.float32((have - 1) / (n - 1)) + np.float64(0.5)).astype(int)
        for have, n in zip(size, source, strict=True)
    )
    for found in both_ways(interpreter, form_for("segments", 3), 3, boxes.astype(np.float32), segments, size, source):
        np.testing.assert_array_equal(found.masks, segments[rows][:, columns] == np.arange(1, 4)[:, None, None])


@settings(max_examples=12)
@given(seed=st.integers(0, 999), source=SOURCES, rays=st.sampled_from([3, 7]))
def test_polygons_are_filled_as_opencv_does(interpreter, seed, source, rays):
    """Even those that cross themselves, or shrink to a point."""
    polygons = np.random.default_rng(seed).uniform(0, [59, 39], (3, rays, 2)).astype(np.float32)
    polygons[2] = polygons[2, 0]
    scaled = polygons / (np.float32([60, 40]) / np.float32(source[::-1]))
    expected = [cv2.drawContours(np.zeros(source, np.uint8), [each.astype(np.int32)], -1, 1, -1) for each in scaled]
    form, boxes = form_for("polygons", 3, rays=rays), np.zeros((3, 4), np.float32)
    for found in both_ways(interpreter, form, 3, boxes, polygons, (40, 60), source):
        np.testing.assert_array_equal(found.polygons, scaled)
        np.testing.assert_array_equal(found.masks, expected)


@pytest.mark.parametrize("wild", [np.nan, np.inf, -1e30])
@pytest.mark.parametrize("name", ["map_masks", "polygons"])
def test_wild_shapes_stay_inside_the_image(interpreter, name, wild):
    form = form_for(name, 1, **({"rays": 4} if name == "polygons" else {"mask_stride": 4}))
    outputs = {"count": np.array([1], np.int32), "boxes": np.full((1, 4), wild, np.float32)}
    outputs[form.output] = np.full((1, 4, 2), wild, np.float32)
    windows = place_by_plans(interpreter.run, form, outputs, (16, 8), (9, 9)).windows
    assert ((windows >= 0) & (windows <= 9)).all()


@settings(max_examples=10)
@given(seed=st.integers(0, 999), source=SIDES, size=st.tuples(st.integers(4, 16), st.integers(90, 600)))
def test_the_pillow_kernel_gives_pillows_bytes(interpreter, seed, source, size):
    image = np.random.default_rng(seed).integers(0, 256, (*source, 3), np.uint8)
    canvas = (size[0] + 1, size[1] + 3)
    rows, parameters = image[..., ::-1].reshape(len(image), -1), resize_parameters(image, size, canvas) | {"bgr": 1}
    actual, *_ = interpreter.run(resize_plan("pillow"), [rows], **parameters)
    np.testing.assert_array_equal(actual, resize_pad(image, size, canvas, "pillow"))


@pytest.mark.parametrize("source", [(17, 31), (130, 210)])
def test_sampled_masks_equal_grid_sample(interpreter, source):
    form, outputs = form_case(0, "sampled_masks", k=6, count=5, size=(40, 60))
    boxes, masks = outputs["boxes"], outputs["masks"]
    boxes[4, 2] = boxes[4, 0] = 20.1
    x1, y1, x2, y2 = resize_boxes(torch.from_numpy(boxes[:4]), (40, 60), source)[:, :, None, None].unbind(1)
    y, x = torch.arange(source[0])[:, None] + 0.5, torch.arange(source[1]) + 0.5
    grid = torch.stack(torch.broadcast_tensors((x - x1) / (x2 - x1), (y - y1) / (y2 - y1)), 3) * 2 - 1
    soft = torch.nn.functional.grid_sample(torch.from_numpy(masks[:4, None]), grid, align_corners=False)[:, 0].numpy()
    kernels, host = both_ways(interpreter, form, 5, boxes, masks, (40, 60), source)
    for found in kernels, host:
        assert not ((found.masks[:4] != (soft >= 0.5)) & (np.abs(soft - 0.5) > 1e-4)).any()
    assert (kernels.masks[4] == host.masks[4]).all() and host.masks[4].any(0).sum() == 3  # A box with no width.


def test_keypoints_are_scaled_back_and_keep_their_logits(interpreter):
    form, outputs = form_case(0, "keypoints", k=5, count=3, size=(40, 60))
    for found in both_ways(interpreter, form, 3, outputs["boxes"], outputs["keypoints"], (40, 60), (80, 240)):
        np.testing.assert_array_equal(found.keypoints, outputs["keypoints"][:3] * [4, 2, 1])
        assert found.masks is None
