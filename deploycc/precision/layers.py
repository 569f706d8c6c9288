"""The dense layers of a graph, and what lies around each."""

from collections import defaultdict

import onnx_graphsurgeon as gs

DENSE = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_RESHAPES = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})


def _is_matrix(weights: gs.Constant) -> bool:
    return len(weights.shape) > 1 and weights.values.dtype.kind == "f"


def dense_layers(graph: gs.Graph) -> dict[str, list[gs.Node]]:
    """The nodes that use each set of constant weights, in the graph's order."""
    layers = defaultdict(list)
    for node in graph.nodes:
        if node.op in DENSE and isinstance(node.inputs[1], gs.Constant) and _is_matrix(node.inputs[1]):
            layers[node.inputs[1].name].append(node)
    return dict(layers)


def output_axis(node: gs.Node) -> int:
    """The axis of the weights that runs over output channels."""
    return (
        0
        if node.op == "Conv" or node.attrs.get("transB")
        else len(node.inputs[1].shape) - 1
        if node.op == "MatMul"
        else 1
    )


def producer(tensor: gs.Tensor) -> gs.Node | None:
    return tensor.inputs[0] if tensor.inputs else None


def readers(tensor: gs.Tensor) -> list[gs.Node]:
    """The nodes that read the tensor's values, not just its shape."""
    return [node for node in tensor.outputs if node.op != "Shape"]


def after(tensor: gs.Tensor, *operators: str) -> gs.Tensor:
    """The output of the tensor's only reader if that is one of `operators`; otherwise the tensor itself."""
    nodes = readers(tensor)
    return nodes[0].outputs[0] if len(nodes) == 1 and nodes[0].op in operators else tensor


def quantized_sides(graph: gs.Graph) -> list[gs.Tensor]:
    """The activations on both sides of each dense layer. INT8 needs their ranges, even where FP16 keeps them FP32."""
    nodes = [node for each in dense_layers(graph).values() for node in each]
    sides = (side for node in nodes for side in (node.inputs[0], node.outputs[0], after(node.outputs[0], "Relu")))
    return [side for side in sides if isinstance(side, gs.Variable)]


def past_reshapes(tensor: gs.Tensor) -> gs.Tensor:
    while (moved := after(tensor, *_RESHAPES)) is not tensor:
        tensor = moved
    return tensor


def keeps_values(node: gs.Node) -> bool:
    """Whether each output value is one of the first input's, so that both can share one scale."""
    return (
        node.op in _RESHAPES
        or node.op == "MaxPool"
        or (node.op == "Resize" and node.attrs.get("mode", "nearest") == "nearest")
    )
