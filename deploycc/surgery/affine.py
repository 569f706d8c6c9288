"""Fold a scale and a shift of each channel into the convolution before them, so that it is one INT8 layer.

Before:  Conv(w, b) -> Mul(s) -> Add(t), as a frozen batch norm exports;  or Conv -> BatchNormalization
After:   Conv(w * s, b * s + t)
"""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray


def _affine(node: gs.Node, shape: tuple[int, ...]) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """The scale and shift that the node applies to each channel of a convolution with weights of this shape."""
    constants = [tensor.values.astype(np.float64) for tensor in node.inputs if isinstance(tensor, gs.Constant)]
    if node.op == "BatchNormalization" and len(constants) == 4 and len(node.outputs) == 1:
        gain, shift, mean, variance = constants
        scale = gain / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        return scale, shift - mean * scale
    if node.op not in ("Mul", "Add") or len(constants) != 1 or not np.isfinite(constants[0]).all():
        return None
    sizes = (1,) * (len(shape) - constants[0].ndim) + constants[0].shape
    if len(sizes) > len(shape) or sizes[1] != constants[0].size or sizes[1] not in (1, shape[0]):
        return None
    values = np.broadcast_to(constants[0].reshape(-1), shape[0])
    return (values, np.zeros(shape[0])) if node.op == "Mul" else (np.ones(shape[0]), values)


def fold_affine(graph: gs.Graph) -> None:
    results = {tensor.name for tensor in graph.outputs}
    for conv in graph.nodes:
        if conv.op != "Conv" or not all(isinstance(tensor, gs.Constant) for tensor in conv.inputs[1:]):
            continue
        while len((made := conv.outputs[0]).outputs) == 1 and made.name not in results:
            weights, follower = conv.inputs[1], made.outputs[0]
            if not any(follower is node for node in graph.nodes) or not (
                found := _affine(follower, weights.values.shape)
            ):
                break
            scale, shift = found
            bias = shift + (conv.inputs[2].values * scale if conv.inputs[2:] else 0)
            scaled = weights.values * scale.reshape(-1, *[1] * (weights.values.ndim - 1))
            # A layer is known by its weights' name, so they keep it unless another node reads them too.
            name = weights.name if len(weights.outputs) == 1 else f"{weights.name}/{made.name}"
            conv.inputs = [
                conv.inputs[0],
                gs.Constant(name, scaled.astype(weights.dtype)),
                gs.Constant(f"{made.name}/bias", bias.astype(weights.dtype)),
            ]
            result = follower.outputs.pop()
            follower.inputs.clear()
            conv.outputs = [result]
    graph.cleanup()
