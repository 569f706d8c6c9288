"""Questions about a graph that someone else wrote, where names may be missing and shapes unknown."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper

Shape = tuple[int | None, ...]


def standard(node: onnx.NodeProto) -> str:
    """The node's operator if it is one of ONNX's own, else an empty string."""
    return node.op_type if node.domain in ("", "ai.onnx") else ""


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    value = next((helper.get_attribute_value(item) for item in node.attribute if item.name == name), default)
    return value.decode() if isinstance(value, bytes) else value


def operand(node: onnx.NodeProto, at: int) -> str:
    """The name of an input, which is empty if an optional one is left out."""
    return node.input[at] if at < len(node.input) else ""


def describe(node: onnx.NodeProto) -> str:
    kind = standard(node) or f"{node.domain}::{node.op_type}"
    return f"{kind} {node.name!r}" if node.name else f"the {kind} that makes {next(iter(node.output), '')!r}"


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for item in node.attribute for graph in ([item.g] if item.HasField("g") else item.graphs)]


def nested(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The nodes inside a Loop, an If or a Scan, at any depth."""
    for graph in subgraphs(node):
        yield from walk(graph)


def walk(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        yield from nested(node)


class View:
    """The types, shapes and constants of a graph's tensors, as far as the model states them."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if standard(node) == "Constant" and (value := attribute(node, "value")) is not None:
                self._constants[node.output[0]] = value
            elif standard(node) == "Constant" and (value := attribute(node, "value_ints")) is not None:
                self._constants[node.output[0]] = helper.make_tensor("", onnx.TensorProto.INT64, [len(value)], value)
        self._types = {value.name: value.type.tensor_type for value in (*graph.output, *graph.value_info, *graph.input)}

    def dtype(self, name: str) -> str | None:
        if name in self._constants:
            code = self._constants[name].data_type
        else:
            code = self._types[name].elem_type if name in self._types else 0
        return helper.tensor_dtype_to_np_dtype(code).name if code else None

    def shape(self, name: str) -> Shape | None:
        if name in self._constants:
            return tuple(self._constants[name].dims)
        if name not in self._types or not self._types[name].HasField("shape"):
            return None
        dims = self._types[name].shape.dim
        return tuple(dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in dims)

    def values(self, name: str) -> list[Any] | None:
        """The elements of a constant."""
        return numpy_helper.to_array(self._constants[name]).ravel().tolist() if name in self._constants else None
