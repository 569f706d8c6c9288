"""INT8 as ONNX Runtime's CPU kernels fuse it: unsigned activations with zero points, on both sides of a layer.

Before:  x -> Conv(w, b) -> Relu -> ...
After:   x -> Q -> DQ -> Conv(DQ(w), DQ(b)) -> Relu -> Q -> DQ ...      which it runs as one QLinearConv

Weights get 7 bits. Without VNNI, x86 adds pairs of products in 16 bits and saturates: 2 x 255 x 127 does not
fit there, and 2 x 255 x 63 does.
"""

import numpy as np
import onnx_graphsurgeon as gs

from deploycc.bundle.calibration import Calibration
from deploycc.precision import layers, qdq

WEIGHT_LEVELS = 63
FUSED = frozenset({"Conv", "Gemm", "MatMul"})  # It has no INT8 ConvTranspose.


def _asymmetric(low: float, high: float) -> tuple[np.float32, np.uint8]:
    low, high = min(low, 0), max(high, 0)
    scale = np.float32(max(high - low, 1e-6) / 255)
    return scale, np.uint8(round(-low / scale))


def quantize_for_onnxruntime(graph: gs.Graph, calibration: Calibration) -> None:
    """Stage markers must have been bypassed."""
    chosen = {
        name: nodes
        for name, nodes in layers.dense_layers(graph).items()
        if name in calibration.int8_layers["onnxruntime"]
    }
    int8 = {id(node) for nodes in chosen.values() for node in nodes}
    points: dict[str, tuple[gs.Tensor, np.float32, np.uint8]] = {}

    def mark(tensor: gs.Tensor) -> None:
        points.setdefault(tensor.name, (tensor, *_asymmetric(*calibration.ranges[tensor.name])))

    born: set[str] = set()  # The tensors that exist only as integers. Any other keeps its floats for float readers.
    fused: set[int] = set()  # The nodes that work on integers.
    for node in graph.nodes:
        adds = node.op == "Add" and all(tensor.name in points for tensor in node.inputs)
        if id(node) in int8 or (adds and layers.after(node.outputs[0], "Relu").name in calibration.ranges):
            fused.add(id(node))
            mark(node.inputs[0])
            if node.op != "MatMul":  # That fuses with a float result, which its bias and a transformer's norms want.
                mark(result := layers.after(node.outputs[0], "Relu"))  # With a range from zero, Q itself is the ReLU.
                born.add(result.name)
        elif layers.keeps_values(node) and node.inputs[0].name in born:
            born.add(node.outputs[0].name)
            fused.add(id(node))
            points[node.outputs[0].name] = (node.outputs[0], *points[node.inputs[0].name][1:])

    for name, nodes in chosen.items():
        for number, node in enumerate(nodes):
            input_scale = points[node.inputs[0].name][1]
            steps = np.maximum(qdq.weight_magnitudes(node) / WEIGHT_LEVELS, np.float32(1e-12))
            if len(node.inputs) > 2 and isinstance(bias := node.inputs[2], gs.Constant) and bias.shape == steps.shape:
                # The bias joins a 32-bit sum, so a channel of tiny weights needs a coarser step to hold it.
                steps = np.maximum(steps, np.abs(bias.values) / (input_scale * 2**30))
                integers = np.rint(bias.values / (input_scale * steps)).astype(np.int32)
                node.inputs[2] = qdq.dequantized_constant(
                    graph, f"{name}/{number}/bias", integers, input_scale * steps, 0
                )
            rounded, axis = qdq.round_weights(node, steps), layers.output_axis(node)
            node.inputs[1] = qdq.dequantized_constant(graph, f"{name}/{number}", rounded, steps, axis)

    for tensor, scale, zero in points.values():
        users, values = list(tensor.outputs), qdq.quantize(graph, tensor, scale, zero)
        restored = qdq.dequantize(graph, values, scale, zero)
        for user in (user for user in users if tensor.name in born or id(user) in fused):
            # A shape is read off the integers, which leaves the floats with no reader to keep them alive.
            replacement = values if user.op == "Shape" else restored
            user.inputs = [replacement if item is tensor else item for item in user.inputs]
