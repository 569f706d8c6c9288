"""The kernels' IoU test has no division, and must still fall exactly as a rounded quotient does."""

import numpy as np
import pytest

COUNT = 1 << 15


def on_the_interpreter(a, b, threshold):
    import torch

    from tests.ops.iou_kernel import compare

    out = torch.zeros(COUNT, dtype=torch.int32)
    with np.errstate(all="ignore"):
        compare[(1,)](torch.from_numpy(a), torch.from_numpy(b), torch.tensor([threshold]), out, COUNT)
    return out.numpy() > 0


@pytest.mark.parametrize("threshold", [0, 1e-3, 0.3, 0.45, 0.5, 0.6999999, 0.7, 0.99999994, 1])
def test_it_equals_division_within_a_few_steps_of_the_threshold(interpreter, threshold):
    random = np.random.default_rng(0)
    a = np.zeros((COUNT, 4), np.float32)
    a[:, 2:] = 2 ** random.uniform(-8, 12, (COUNT, 2))
    b = a.copy()
    b[:, 2] *= threshold * (1 + random.uniform(-4e-7, 4e-7, COUNT)) + 1e-9 * random.integers(0, 2, COUNT) * (
        not threshold
    )
    b[:5] = [[0, 0, 0, 0], [9e3, 0, 0, 9e3], [0, 0, np.inf, 1], [0, 0, np.nan, 1], [-np.inf, 0, np.inf, 1]]
    with np.errstate(all="ignore"):
        shared = (np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])).clip(0).prod(1)
        areas = [(box[:, 2:] - box[:, :2]).prod(1) for box in (a, b)]
        expected = shared / (areas[0] + areas[1] - shared) > np.float32(threshold)
    assert threshold > 0.999 or 0.2 < expected.mean() < 0.8
    assert np.array_equal(interpreter.call("tests.ops.test_iou:on_the_interpreter", a, b, float(threshold)), expected)
