"""Put our ops in the place of RoI pooling and NonMaxSuppression nodes.

Before:  NonMaxSuppression -> [n, 3] -> Gather ... -> output [n, ...]
After:   OnnxNms -> [most, 3] -> Gather ... -> zero the padding -> output [most, ...], and the count as an output
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from deploycc.bundle.signature import Padding
from deploycc.ops import OnnxNms, Op, PyramidRoiAlign
from deploycc.ops.body import Body, Value, onnx_type
from deploycc.ops.nodes import ATTRIBUTE, DOMAIN
from deploycc.ops.onnx_nms import NO_LIMIT
from deploycc.ops.roi_align import Mode
from deploycc.surgery.foreign.report import Finding
from deploycc.surgery.foreign.rows import Count, Padded
from deploycc.surgery.foreign.view import Shape, View, attribute, describe, operand, walk

ROI_MODES: dict[str, Mode] = {"avg": "average", "max": "corner_max"}


class Rewriter:
    def __init__(self, graph: onnx.GraphProto, view: View, padded: dict[str, Padded]) -> None:
        self._graph, self._view, self._padded = graph, view, padded
        self._taken = {value.name for value in (*graph.input, *graph.initializer)}
        self._taken.update(name for node in walk(graph) for name in node.output)
        prefixes = (f"adopted{number}" for number in itertools.count())
        self._g = Body(next(p for p in prefixes if not any(name.startswith(f"{p}/") for name in self._taken)))
        self._counts: dict[Count, Value] = {}

    def replace(self, chosen: set[str]) -> tuple[Finding, ...]:
        findings = []
        for node in self._graph.node:
            if chosen.isdisjoint(node.output):
                self._g.nodes.append(node)
                continue
            op = self._nms(node) if node.op_type == "NonMaxSuppression" else self._pooling(node)
            findings.append(Finding(node=describe(node), detail=type(op).__name__))
        return tuple(findings)

    def finish(self) -> dict[str, Padding]:
        """Zero the outputs' padding, add their counts, and put the new nodes in the graph."""
        g, graph, paddings = self._g, self._graph, {}
        for value in (*graph.value_info, *graph.output):
            if value.name in self._padded and (dims := value.type.tensor_type.shape.dim):
                dims[self._padded[value.name].axis].Clear()  # A tracer may have noted its example's length.
        names: dict[Count, str] = {}
        for output in [value for value in graph.output if value.name in self._padded]:
            (axis, rows, _), raw = self._padded[output.name], g.value()
            self._rename(output.name, raw.name)
            graph.value_info.append(helper.make_value_info(raw.name, output.type))
            after = [1] * (len(output.type.tensor_type.shape.dim) - axis - 1)
            real = (g.arange(raw.size(axis)) < self._count(rows).to("int64")).reshape(-1, *after)
            dtype = self._view.dtype(output.name)
            self._name(raw & real if dtype == "bool" else g.Where(real, raw, self._zero(dtype)), output.name)
            if rows not in names:
                choices = (f"count_{number}" if number else "count" for number in itertools.count())
                names[rows] = next(name for name in choices if name not in self._taken and name not in names.values())
                self._name(g.Identity(self._count(rows)), names[rows])
                graph.output.append(helper.make_tensor_value_info(names[rows], onnx.TensorProto.INT32, [1]))
            paddings[output.name] = Padding(count=names[rows], axis=axis)
        nodes = onnx.GraphProto(node=g.nodes).node
        del graph.node[:]
        graph.node.extend(nodes)
        return paddings

    def _zero(self, dtype: str | None) -> Value:
        return self._g.Constant(value=onnx.numpy_helper.from_array(np.zeros((), dtype)))

    def _name(self, value: Value, name: str) -> None:
        """Name the result of the newest node."""
        assert self._g.nodes[-1].output[0] == value.name
        self._g.nodes[-1].output[0] = name

    def _rename(self, old: str, new: str) -> None:
        for names in (names for node in self._g.nodes for names in (node.input, node.output)):
            names[:] = [new if name == old else name for name in names]

    def _count(self, rows: Count) -> Value:
        if rows not in self._counts:
            self._counts[rows] = self._g.Min(self._counts[Count(rows.source)], np.array([rows.limit], np.int32))
        return self._counts[rows]

    def _merged(self, name: str, shape: Sequence[int | None]) -> Shape:
        """What an operator's definition says of a tensor's shape, and what inference found."""
        known = self._view.shape(name) or ()
        if len(known) != len(shape):
            return tuple(shape)
        merged = [found if dim is None else dim for dim, found in zip(shape, known, strict=True)]
        if name in self._padded:
            merged[self._padded[name].axis] = None
        return tuple(merged)

    def _declare(self, name: str, dtype: str, shape: Sequence[int | None]) -> None:
        """Plans are made from these declarations."""
        declared = helper.make_tensor_value_info(name, onnx_type(dtype), self._merged(name, shape))
        values = [value for value in (*self._graph.value_info, *self._graph.output) if value.name == name]
        for value in values or [self._graph.value_info.add()]:
            value.CopyFrom(declared)

    def _input(self, name: str, dtype: str, shape: Sequence[int | None]) -> Value:
        shape = self._merged(name, shape)
        if (self._view.dtype(name), self._view.shape(name)) == (dtype, shape):
            return Value(self._g, name)
        value = Value(self._g, name).to(dtype)
        self._declare(value.name, dtype, shape)
        return value

    def _scalar(self, name: str, default: Any) -> Value:
        """With shape [1]. An empty tensor counts as left out."""
        dtype = np.asarray(default).dtype.name
        values = self._view.values(name) if self._given(name) else [default]
        value = Value(self._g, name).reshape(1) if values is None else self._g.constant(np.array(values[:1], dtype))
        self._declare(value.name, dtype, [1])
        return value

    def _given(self, name: str) -> bool:
        return bool(name) and 0 not in (self._view.shape(name) or ())

    def _emit(self, op: Op, inputs: Sequence[Value], outputs: Sequence[str]) -> Op:
        names = [value.name for value in inputs]
        self._g.nodes.append(helper.make_node("Op", names, outputs, domain=DOMAIN, **{ATTRIBUTE: op.dumps()}))
        return op

    def _nms(self, node: onnx.NodeProto) -> Op:
        boxes, scores, cap, iou_threshold, score_threshold = (operand(node, at) for at in range(5))
        limit = (self._view.values(cap) or [NO_LIMIT])[0] if self._given(cap) else 0
        op = OnnxNms(centers=bool(attribute(node, "center_point_box")), limit=min(max(limit, 1), NO_LIMIT))
        inputs = [
            self._input(boxes, "float32", [None, None, 4]),
            self._input(scores, "float32", [None] * 3),
            self._count(self._padded[boxes].rows) if boxes in self._padded else self._scalar("", np.int32(NO_LIMIT)),
            self._scalar(cap, np.int64(0)),
            self._scalar(iou_threshold, np.float32(0)),
            *([self._scalar(score_threshold, np.float32(0))] if self._given(score_threshold) else []),
        ]
        count = self._counts[Count(node.output[0])] = self._g.value()
        self._declare(node.output[0], "int64", [None, 3])
        self._declare(count.name, "int32", [1])
        return self._emit(op, inputs, [node.output[0], count.name])

    def _pooling(self, node: onnx.NodeProto) -> Op:
        features, scales = node.input[0], (attribute(node, "spatial_scale", 1.0),)
        if node.op_type == "MaxRoiPool":
            op = PyramidRoiAlign(size=attribute(node, "pooled_shape"), scales=scales, mode="pool")
            rows = self._input(node.input[1], "float32", [None, 5])
            inputs = [rows.slice(1, 1, 5), self._g.Gather(rows, 0, axis=1).to("int32")]
            self._declare(inputs[0].name, "float32", [None, 4])
            self._declare(inputs[1].name, "int32", [None])
        else:
            op = PyramidRoiAlign(
                size=(attribute(node, "output_height", 1), attribute(node, "output_width", 1)),
                scales=scales,
                samples=max(attribute(node, "sampling_ratio", 0), 0),
                aligned=attribute(node, "coordinate_transformation_mode", "half_pixel") == "half_pixel",
                mode=ROI_MODES[attribute(node, "mode", "avg")],
            )
            inputs = [self._input(node.input[1], "float32", [None, 4]), self._input(node.input[2], "int32", [None])]
        channels = (self._view.shape(features) or ())[1]
        self._declare(node.output[0], str(self._view.dtype(features)), [None, channels, *op.size])
        return self._emit(op, [*inputs, Value(self._g, features)], node.output)
