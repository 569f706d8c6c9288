"""For the CPU: compute GroupNorm's statistics in two steps, first along rows and then over the rest.

Before:  x -> Reshape -> InstanceNormalization -> Reshape [-> Mul(weight)] -> y
After:   d = x - mean(x);  y = d * (weight / sqrt(mean(d * d) + eps))

ONNX Runtime adds up a whole group in one FP32 sum. On a large map with flat parts, such as padding, that is off by
3e-4, which is enough to change detections. This is within 2e-6, and works in any layout.
"""

from collections import defaultdict

import numpy as np
import onnx
from onnx import helper, numpy_helper

from deploycc.ops.body import Body, Value


def _normalized(g: Body, x: Value, channels: int, groups: int, eps: float, weight: Value | None) -> Value:
    def mean(values: Value) -> Value:
        by_group = g.ReduceMean(g.ReduceMean(values, [3]).reshape(0, groups, -1), [2])
        return g.Expand(by_group, [1, 1, channels // groups]).reshape(0, channels, 1, 1)

    centred = x - mean(x)
    return centred * g.Div(weight or 1.0, g.Sqrt(mean(centred * centred) + eps))


def sum_groups_in_steps(model: onnx.ModelProto) -> bool:
    """Returns whether anything changed."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {value.name: value.type.tensor_type.shape.dim for value in (*graph.input, *graph.value_info)}
    makers = {name: node for node in graph.node for name in node.output}
    readers: dict[str, list[onnx.NodeProto]] = defaultdict(
        list, {value.name: [onnx.NodeProto()] for value in graph.output}
    )
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)

    def only_reader(node: onnx.NodeProto, operator: str) -> onnx.NodeProto | None:
        found = readers[node.output[0]]
        return found[0] if [each.op_type for each in found] == [operator] else None

    def is_all(name: str, value: float) -> bool:
        return name in constants and bool(np.all(numpy_helper.to_array(constants[name]) == value))

    replaced: dict[str, list[onnx.NodeProto]] = {}  # By the output of a node, what takes its place.
    for norm in [node for node in graph.node if node.op_type == "InstanceNormalization"]:
        split, join = makers.get(norm.input[0], onnx.NodeProto()), only_reader(norm, "Reshape")
        if split.op_type != "Reshape" or not join or not only_reader(split, norm.op_type):
            continue
        dims, groups = shapes.get(split.input[0], ()), [*constants.get(norm.input[1], onnx.TensorProto()).dims]
        target = makers.get(join.input[1], onnx.NodeProto())
        restored = (target.op_type, *target.input) == ("Shape", split.input[0]) and not any(
            a.i for a in target.attribute
        )
        same = len(dims) == 4 and (restored or [*dims] == [*shapes.get(join.output[0], ())])
        if not (same and is_all(norm.input[1], 1) and is_all(norm.input[2], 0)):
            continue
        if not (channels := dims[1].dim_value) or channels % groups[0]:
            continue
        g, scale = Body(f"{join.output[0]}/norm"), only_reader(join, "Mul")
        if scale and [*constants.get(scale.input[1], onnx.TensorProto()).dims] != [channels, 1, 1]:
            scale = None
        eps = next((item.f for item in norm.attribute if item.name == "epsilon"), 1e-5)
        weight = Value(g, scale.input[1]) if scale else None
        result = _normalized(g, Value(g, split.input[0]), channels, groups[0], eps, weight)
        replaced |= {node.output[0]: [] for node in (split, norm, join)}
        last = (scale or join).output[0]
        replaced[last] = [*g.nodes, helper.make_node("Identity", [result.name], [last])]
    nodes = [new for node in graph.node for new in replaced.get(node.output[0], [node])]
    del graph.node[:]
    graph.node.extend(nodes)
    return bool(replaced)
