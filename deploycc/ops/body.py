"""Write an op's standard ONNX form as expressions: `g.Exp(x) * 0.5` records two nodes and a constant."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 19  # The first with FP16 quantization scales.


def onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _binary(op_type: str) -> Callable[[Value, Any], Value]:
    return lambda self, other: self.g.emit(op_type, self, other)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. Python floats become FP32 constants and Python ints become INT64 constants."""

    g: Body
    name: str

    __add__ = _binary("Add")
    __sub__ = _binary("Sub")
    __mul__ = _binary("Mul")
    __truediv__ = _binary("Div")
    __floordiv__ = _binary("Div")  # On integers that are not negative.
    __and__ = _binary("And")
    __or__ = _binary("Or")
    __lt__ = _binary("Less")
    __le__ = _binary("LessOrEqual")
    __gt__ = _binary("Greater")
    __ge__ = _binary("GreaterOrEqual")

    def to(self, dtype: str) -> Value:
        return self.g.Cast(self, to=onnx_type(dtype))

    def size(self, axis: int) -> Value:
        """One dimension, with shape [1]."""
        return self.g.Shape(self, start=axis, end=axis + 1)

    def reshape(self, *dims: int | Value) -> Value:
        """As in ONNX, 0 keeps a dimension."""
        return self.g.Reshape(self, self.g.shape(*dims))

    def unsqueeze(self, *axes: int) -> Value:
        return self.g.Unsqueeze(self, axes)

    def slice(self, axis: int, start: int, stop: int) -> Value:
        return self.g.Slice(self, [start], [stop], [axis])


class Body:
    """The nodes of one op.

    With `static`, the op must keep to what every TensorRT builds: no NonZero, NonMaxSuppression or RoiAlign,
    and no shape that depends on data.
    """

    def __init__(self, prefix: str, *, static: bool = False) -> None:
        self.static = static
        self.nodes: list[onnx.NodeProto] = []
        self._names: Iterator[str] = (f"{prefix}/{number}" for number in itertools.count())

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        return lambda *inputs, **attributes: self.emit(op_type, *inputs, **attributes)

    def value(self) -> Value:
        return Value(self, next(self._names))

    def constant(self, item: Any) -> Value:
        if isinstance(item, Value):
            return item
        array = np.asarray(item)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        return self.emit("Constant", value=numpy_helper.from_array(array))

    def emit(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        names = ["" if item is None else self.constant(item).name for item in inputs]
        results = [self.value() for _ in range(outputs)]
        self.nodes.append(
            helper.make_node(op_type, names, [r.name for r in results], name=results[0].name, **attributes)
        )
        return results[0] if outputs == 1 else results

    def shape(self, *dims: int | Value) -> Value:
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(dims)
        return self.Concat(*([dim] if isinstance(dim, int) else dim for dim in dims), axis=0)

    def arange(self, length: Value) -> Value:
        return self.Range(0, self.Squeeze(length, [0]), 1)

    def any(self, flags: Value) -> Value:
        return self.ReduceMax(flags.to("int32"), keepdims=0) > np.int32(0)

    def loop(
        self,
        limit: Value | int,
        state: Sequence[tuple[Value, str]],
        step: Callable[..., tuple[Value, Sequence[Value]]],
        stacked: Sequence[str] = (),
    ) -> list[Value]:
        """Repeat `step(round, *state) -> (go on?, new state)`, at most `limit` times.

        `state` gives each starting value and its type. After the new state, `step` may give a value of each of the
        `stacked` types, and the rounds' values come out stacked.
        """
        outer, self.nodes = self.nodes, []
        inputs = [self.value() for _ in range(len(state) + 2)]
        again, results = step(inputs[0], *inputs[2:])
        types = ["int64", "bool", *(dtype for _, dtype in state), *stacked]
        shapes: list[list[int] | None] = [[], [], *(None for _ in results)]

        def declare(values: Sequence[Value], skip: int) -> list[onnx.ValueInfoProto]:
            return [
                helper.make_tensor_value_info(value.name, onnx_type(dtype), shape)
                for value, dtype, shape in zip(values, types[skip:], shapes[skip:], strict=False)
            ]

        graph = helper.make_graph(self.nodes, inputs[0].name, declare(inputs, 0), declare([again, *results], 1))
        self.nodes = outer
        final = self.emit("Loop", limit, True, *(value for value, _ in state), outputs=len(results), body=graph)
        return [final] if len(results) == 1 else final

    def for_each(self, count: Value, types: Sequence[str], step: Callable[[Value], Sequence[Value]]) -> list[Value]:
        """The results of `step(i)` for each i below `count`, which has shape [1], stacked."""
        return self.loop(self.Squeeze(count, [0]), [], lambda at: (self.constant(True), step(at)), types)
