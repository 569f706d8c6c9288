"""Weights for a model from a seed and their names alone, so that any environment can make the same."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The last layers' spread and bias, by a part of their names. Boxes and rays come out some tens of pixels long.
_OUTPUTS = {
    "conv_cls": (2.0, 0.0),
    "polar_cls": (2.0, 0.0),
    "centerness": (1.0, 0.0),
    "conv_mask_list_": (4.0, 0.0),
    "conv_mask_list": (4.0, -3.0),
    "conv_kernel": (0.4, -0.02),
    "conv_reg": (0.5, 3.5),
    "polar_reg": (0.5, 3.5),
    "polar_mask": (0.3, 3.5),
}
_RESIDUAL = ("bn3.weight", "gn3.weight", "conv3.norm.weight")
CLASS_BIASES = ("conv_cls.bias", "polar_cls.bias")


def _weight(name: str, shape: Sequence[int]) -> NDArray[np.float32]:
    random = np.random.default_rng(zlib.crc32(name.encode()))
    output = next((setting for part, setting in _OUTPUTS.items() if part in name), None)
    if len(shape) == 4:
        values = random.standard_normal(shape, np.float32) * np.float32(np.prod(shape[1:]) ** -0.5)
        # Without their mean over channels, filters respond to the picture and not to ReLU's constant part.
        return (values - values.mean(1, keepdims=True) * (shape[1] > 3)) * np.float32(output[0] if output else 1.5)
    if len(shape) == 2:
        values = random.standard_normal(shape, np.float32) * np.float32(1.5 * shape[1] ** -0.5)
        return values - values.mean(1, keepdims=True)
    if name.endswith(("weight", "running_var", "scale")):
        return np.asarray(random.uniform(0.8, 1.2, shape) * (0.3 if name.endswith(_RESIDUAL) else 1), np.float32)
    return np.asarray(random.normal(0, 0.01 if output else 0.1, shape) + (output[1] if output else 0), np.float32)


def seeded_state(
    shapes: Mapping[str, Sequence[int]], class_bias: float = 0, layers: Mapping[str, Any] | None = None
) -> dict[str, NDArray[np.float32]]:
    """`class_bias` sets how many candidates there are. `layers` give some a gain for their weights, and a bias."""
    state = {
        name: np.asarray(_weight(name, shape) + np.float32(class_bias * name.endswith(CLASS_BIASES)))
        for name, shape in shapes.items()
    }
    for name, (gain, bias) in (layers or {}).items():
        state[f"{name}.weight"] *= np.float32(gain)
        state.update({f"{name}.bias": np.array(bias, np.float32)} if bias else {})
    return state
