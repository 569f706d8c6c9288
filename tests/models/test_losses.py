"""The targets and losses of SOLO and PolarMask, on cases worked out from the papers' formulas."""

import math

import numpy as np
import pytest
import torch

from deploycc.builtin import polarmask_tiny, solov2_tiny
from models import canvases, polar_losses, solo_losses
from models.focal import NOTHING, focal_loss

ANY = (0, math.inf)


def rectangles(*boxes, canvas=(64, 128)):
    masks = np.zeros((len(boxes), *canvas), bool)
    for mask, (x0, y0, x1, y1) in zip(masks, boxes, strict=True):
        mask[y0:y1, x0:x1] = True
    return canvases.measure(np.arange(len(boxes)), masks)


def test_an_object_is_measured_by_its_box_and_its_centre_of_mass():
    masks = np.zeros((1, 8, 8), bool)
    masks[0, 1, 2:5] = masks[0, 5, 2] = True
    objects = canvases.measure(np.array([0]), masks)
    assert objects.boxes.tolist() == [[2, 1, 5, 6]]
    assert objects.centres.tolist() == [[3.25, 2.5]]


def test_focal_loss():
    # At p = 3/4 a wanted class costs 1/4 (1/4)^2 ln(4/3) and another 3/4 (3/4)^2 ln 4.
    loss = focal_loss(torch.full((2, 2), math.log(3)), torch.tensor([1, NOTHING]))
    assert loss.item() == pytest.approx((math.log(4 / 3) / 64 + 3 * 27 / 64 * math.log(4)) / 2)


def test_dice_loss():
    wanted = torch.tensor([[[1.0, 1, 0, 0]]]).expand(3, 1, 4)
    masks = torch.tensor([[[1.0, 1, 0, 0]], [[0, 0, 1, 1]], [[1, 0.5, 0.5, 0]]])
    assert solo_losses.dice_loss(masks, wanted).tolist() == pytest.approx([1 - 4 / 4.002, 1, 1 - 3 / 3.502], abs=1e-6)


def test_an_object_takes_the_cells_under_its_centre_region_on_levels_of_its_size():
    # Its scale is 28.3, and its region x 60 to 68 and y 18 to 22. Cells of the 4 x 4 grid are 32 wide and 16 high.
    owners = solo_losses.assign(rectangles((44, 10, 84, 30)), (2, 4, 2), ((0, 28), (28, 29), (29, 99)))
    assert torch.where(owners == 0)[0].tolist() == [4 + 5, 4 + 6]


def test_an_object_takes_at_most_three_by_three_cells_and_yields_to_a_smaller_one():
    owners = solo_losses.assign(rectangles((65, 32, 67, 34), (0, 0, 128, 64)), (32,), (ANY,)).view(32, 32)
    assert owners[15:18, 15:18].tolist() == [[1, 1, 1], [1, 0, 1], [1, 1, 1]]
    assert (owners != NOTHING).sum() == 9


def test_a_point_needs_a_near_centre_and_a_box_in_range_and_prefers_the_smaller():
    objects = rectangles((0, 0, 60, 60), (32, 32, 44, 44))
    points = torch.tensor([[28.0, 28], [36, 36], [12, 28], [28, 28], [36, 36]])
    ranges = torch.tensor([ANY, ANY, ANY, (0, 31), (9, 99)])
    assert polar_losses.assign(objects, points, torch.full((5,), 8), ranges).tolist() == [0, 1, NOTHING, NOTHING, 0]


def test_rays_start_downwards_turn_right_cross_holes_and_stop_at_the_canvas():
    objects = rectangles((0, 10, 50, 40))
    objects.masks[0, :, 25:35] = False
    rays = polar_losses.ray_lengths(objects, torch.tensor([0, 0]), torch.tensor([[20.0, 15], [30, 20]]), 4)
    expected = torch.tensor([[25.0, 30, 5, 20], [0, 20, 0, 30]])
    torch.testing.assert_close(rays, expected, atol=0.21, rtol=0)  # Half the distance between samples.


def test_polar_centerness_and_iou():
    wanted = torch.tensor([[1.0, 4, 2, 3]])
    assert polar_losses.polar_centerness(wanted).item() == 0.5
    assert polar_losses.polar_iou_loss(torch.full((1, 4), 2.0), wanted).item() == pytest.approx(math.log(11 / 7))


def test_box_iou():
    # A 2 x 2 box and a 4 x 1.5 one share 2 x 1.5.
    loss = polar_losses.box_iou_loss(torch.ones(1, 4), torch.tensor([[1, 0.5, 3, 1]]))
    assert loss.item() == pytest.approx(math.log(7 / 3))


@pytest.mark.parametrize(("model", "family"), [(solov2_tiny, solo_losses), (polarmask_tiny, polar_losses)])
def test_a_batch_without_objects_has_only_a_class_loss(model, family):
    batch = canvases.Batch(torch.zeros(2, 3, 64, 128), torch.tensor([[64, 128]] * 2), [rectangles()] * 2)
    terms = family.losses(model.build(), batch)
    assert 0 < terms.pop("focal") < math.inf
    assert {term.item() for term in terms.values()} == {0}
