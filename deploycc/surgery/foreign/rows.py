"""Prove that padding after an NMS changes no real row, all the way to the graph's outputs.

TensorRT cannot slice by a count that the graph computes, so the rows that `OnnxNms` pads stay padded. A tensor is
*padded* along an axis if its first `count` entries there are what the source model computes. Each rule shows that
an operator keeps this true. An operator with no rule, such as a sum over the rows, ends the proof.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import onnx

from deploycc.ops.onnx_nms import NO_LIMIT
from deploycc.surgery.foreign.view import Shape, View, attribute, describe, nested, operand, standard, subgraphs

_ELEMENTWISE = frozenset(
    "Abs Add And Atan Cast Ceil Celu Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid "  # noqa: SIM905
    "HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow "
    "Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Sub Sum Tan Tanh Where Xor".split()
)
_LAYERS = frozenset(  # They treat each item of axis 0 alone.
    "AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalMaxPool "  # noqa: SIM905
    "GroupNormalization InstanceNormalization LRN MaxPool SpaceToDepth".split()
)
_ALONG_AN_AXIS = {"Softmax": -1, "LogSoftmax": -1, "LpNormalization": -1, "TopK": -1, "Split": 0}  # The default axis.
_MOVERS = frozenset({"Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"})


class Count(NamedTuple):
    """How many rows an NMS selected, but at most `limit`."""

    source: str  # The NMS's output.
    limit: int = NO_LIMIT


class Padded(NamedTuple):
    axis: int
    rows: Count
    natural: bool = False  # It holds the NMS's own indices, so none is negative.


Sizes = tuple[Count | None, ...]  # The elements of a shape. In place of a count, it now holds the padded length.


class UnprovenError(Exception):
    """`sources` are the outputs of the NMS nodes whose rows reach something that padding could change."""

    def __init__(self, reason: str, sources: Iterable[str] = ()) -> None:
        super().__init__(reason)
        self.sources = set(sources)


def _require(condition: object) -> None:
    if not condition:
        raise UnprovenError("")


def _product(dims: Shape) -> int:
    _require(None not in dims)
    return math.prod(dim or 0 for dim in dims)


class Proof:
    """`padded` has each tensor that is padded once the NMS nodes with these outputs are plugins."""

    def __init__(self, graph: onnx.GraphProto, view: View, sources: Collection[str]) -> None:
        self._view = view
        self.padded: dict[str, Padded] = {}
        self._sizes: dict[str, Sizes] = {}
        for node in graph.node:
            reads = [*node.input, *(name for inner in nested(node) for name in inner.input)]
            reads += [value.name for inner in subgraphs(node) for value in inner.output]
            is_source = not {*node.output}.isdisjoint(sources)
            if involved := self._sources(reads):
                try:
                    self._check_nms(node) if is_source else self._follow(node)
                except UnprovenError:
                    reason = f"its rows reach {describe(node)}, whose result padding could change"
                    raise UnprovenError(reason, involved) from None
            if is_source:
                self.padded[node.output[0]] = Padded(0, Count(node.output[0]), natural=True)
        for value in graph.output:
            if value.name in self._sizes or (value.name in self.padded and not view.shape(value.name)):
                reason = f"the output {value.name!r} depends on the number of its rows"
                raise UnprovenError(reason, self._sources([value.name]))

    def _sources(self, names: Sequence[str]) -> set[str]:
        counts = [self.padded[name].rows for name in names if name in self.padded]
        return {count.source for count in (*counts, *(c for name in names for c in self._sizes.get(name, ()))) if count}

    def _shape(self, name: str) -> Shape:
        if (shape := self._view.shape(name)) is None:
            raise UnprovenError("")
        return shape

    def _constant(self, node: onnx.NodeProto, at: int, default: Iterable[int] | None = None) -> list[int]:
        values = self._view.values(name) if (name := operand(node, at)) else default
        if values is None:
            raise UnprovenError("")
        return [*values]

    def _check_nms(self, node: onnx.NodeProto) -> None:
        """A second NMS is told how many of its boxes are real."""
        boxes, scores = (self.padded.get(name) for name in node.input[:2])
        _require(boxes and scores and (boxes.axis, scores.axis) == (1, 2) and boxes.rows == scores.rows)
        _require(not self._sources(node.input[2:]))

    def _follow(self, node: onnx.NodeProto) -> None:
        kind = standard(node)
        if kind == "Shape" or any(name in self._sizes for name in node.input):
            if kind in ("Reshape", "Expand", "ConstantOfShape", "Range", "Resize") and not (
                kind == "Reshape" and node.input[0] in self._sizes
            ):
                self.padded[node.output[0]] = self._sized(node)
            elif any(sizes := self._follow_sizes(node)):
                self._sizes[node.output[0]] = sizes
            return
        if kind in ("Gather", "GatherND", "GatherElements") and node.input[1] in self.padded:
            result = self._gathered(node)
        elif kind in _ELEMENTWISE or kind in ("Concat", "RoiAlign", "MaxRoiPool"):
            result = self._joined(node)
        else:
            _require(not self._sources(node.input[1:]) and operand(node, 0) in self.padded)
            result = self._single(node, self.padded[node.input[0]])
        first = self.padded.get(node.input[0])
        moved = kind in _MOVERS or (kind == "Cast" and self._view.dtype(node.output[0]) in ("int32", "int64"))
        result = result._replace(natural=bool(moved and first and first.natural))
        self.padded.update(dict.fromkeys(filter(None, node.output), result))

    def _follow_sizes(self, node: onnx.NodeProto) -> Sizes:
        """Elements may be picked from shapes and joined into others, but nothing may be computed from a count."""
        kind, first = standard(node), node.input[0]
        if kind == "Shape":
            rank, padded = len(self._shape(first)), self.padded.get(first)
            sizes = tuple(padded.rows if padded and axis == padded.axis else None for axis in range(rank))
            return sizes[attribute(node, "start") : attribute(node, "end")]
        _require(node.output and len(self._shape(node.output[0])) <= 1 and self._view.dtype(node.output[0]) == "int64")
        if kind == "Concat":
            _require(self.padded.keys().isdisjoint(node.input))
            parts = (self._sizes.get(name) or (None,) * _product(self._shape(name)) for name in node.input)
            return tuple(count for part in parts for count in part)
        _require(first in self._sizes and not self._sources(node.input[1:]))
        if kind == "Gather":
            return tuple(self._sizes[first][at] for at in self._constant(node, 1))
        if kind == "Slice":
            _require(self._constant(node, 4, [1]) == [1])
            return self._sizes[first][self._constant(node, 1)[0] : self._constant(node, 2)[0]]
        _require(kind in ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"))
        return self._sizes[first]

    def _sized(self, node: onnx.NodeProto) -> Padded:
        """An operator that is given a count as one of its result's dimensions."""
        kind = standard(node)
        name = operand(node, {"ConstantOfShape": 0, "Resize": 3}.get(kind, 1))
        counts = [(axis, count) for axis, count in enumerate(self._sizes.get(name, ())) if count]
        _require(len(counts) == 1 and [each for each in node.input if each in self._sizes] == [name])
        _require(self.padded.keys().isdisjoint(node.input[1:]))
        (axis, count), data = counts[0], node.input[0]
        if kind == "Range":
            _require((self._constant(node, 0), self._constant(node, 2)) == ([0], [1]))
        elif kind == "Expand":
            from_end = axis - len(self._sizes[name])
            self._check_broadcast(data, from_end, count)
            axis = max(len(self._shape(data)), len(self._sizes[name])) + from_end
        elif kind != "ConstantOfShape":
            _require(data in self.padded and self.padded[data].rows == count)
            before = self._shape(data)[: self.padded[data].axis]
            _require(_product(before) == _product(self._shape(node.output[0])[:axis] if axis else ()))
            _require(kind == "Reshape" or (axis == len(before) == 0 and self._resizes_items(node)))
        return Padded(axis, count)

    def _resizes_items(self, node: onnx.NodeProto) -> bool:
        return not attribute(node, "axes") and not operand(node, 1) and not attribute(node, "keep_aspect_ratio_policy")

    def _check_broadcast(self, name: str, from_end: int, rows: Count) -> None:
        """The tensor has these rows on the axis, or it is the same for all of them."""
        shape = self._shape(name)
        if padded := self.padded.get(name):
            _require((padded.axis - len(shape), padded.rows) == (from_end, rows))
        else:
            _require(len(shape) < -from_end or shape[from_end] == 1)

    def _joined(self, node: onnx.NodeProto) -> Padded:
        """An operator that pairs the rows of several inputs."""
        kind, names = standard(node), [*filter(None, node.input)]
        first = next(name for name in names if name in self.padded)
        axis, rows, _ = self.padded[first]
        if kind in _ELEMENTWISE:
            from_end = axis - len(self._shape(first))
            for name in names:
                self._check_broadcast(name, from_end, rows)
            if kind in ("Div", "Mod") and names[1] in self.padded:  # Padding could divide by zero.
                _require(str(self._view.dtype(names[1])).startswith("float"))
            return Padded(max(len(self._shape(name)) for name in names) + from_end, rows)
        if kind != "Concat":
            _require(axis == 0 and names.pop(0) not in self.padded)
        else:
            _require(len(names) == 1 or attribute(node, "axis") % len(self._shape(first)) != axis)
        _require(all(name in self.padded and self.padded[name][:2] == (axis, rows) for name in names))
        return Padded(axis, rows)

    def _gathered(self, node: onnx.NodeProto) -> Padded:
        """A look-up by padded indices."""
        kind, data, indices = standard(node), self.padded.get(node.input[0]), self.padded[node.input[1]]
        if kind == "GatherND":
            shape = self._shape(node.input[1])
            _require(not attribute(node, "batch_dims") and indices.axis < len(shape) - 1)
            _require(not data or (indices.natural and data.axis < _product(shape[-1:])))
            return indices
        axis = attribute(node, "axis", 0)
        axis += len(self._shape(node.input[0])) if axis < 0 else 0
        if kind == "GatherElements" and indices.axis != axis:
            _require(data and data[:2] == indices[:2])
            return indices
        _require(not data or (indices.natural and data.axis == axis))  # A negative index would count from the padding.
        return indices if kind == "GatherElements" else Padded(axis + indices.axis, indices.rows)

    def _single(self, node: onnx.NodeProto, data: Padded) -> Padded:
        """An operator whose first input alone is padded."""
        kind, shape, (axis, rows, _) = standard(node), self._shape(node.input[0]), data
        rank = len(shape)
        if kind in _LAYERS:
            _require(axis == 0 and not any(node.output[1:]))
        elif kind in _ALONG_AN_AXIS:
            _require(attribute(node, "axis", _ALONG_AN_AXIS[kind]) % rank != axis)
        elif kind == "LayerNormalization":
            _require(axis < attribute(node, "axis", -1) % rank)
        elif kind == "Gemm":
            _require(axis == 0 and not attribute(node, "transA"))
            if bias := operand(node, 2):
                self._check_broadcast(bias, -2, rows)
        elif kind == "MatMul":
            _require(axis < rank - 1 and len(self._shape(node.input[1])) == 2)
        elif kind == "Resize":
            _require(axis == 0 and self._resizes_items(node) and self._constant(node, 2)[:1] == [1])
        elif kind == "Transpose":
            axis = [*attribute(node, "perm", reversed(range(rank)))].index(axis)
        elif kind == "Slice":
            rows = self._sliced(node, data, rank)
        elif kind == "Gather":
            along = attribute(node, "axis", 0) % rank
            _require(along != axis)
            axis += len(self._shape(node.input[1])) - 1 if along < axis else 0
        elif kind == "Unsqueeze":
            added = self._constant(node, 1)
            axis = sorted({*range(rank + len(added))} - {at % (rank + len(added)) for at in added})[axis]
        elif kind in ("Squeeze", "ArgMax", "ArgMin") or kind.startswith("Reduce"):
            given = [attribute(node, "axis", 0)] if kind.startswith("Arg") else self._constant(node, 1)
            gone = {at % rank for at in given}
            _require(gone and axis not in gone)
            axis -= 0 if attribute(node, "keepdims", kind != "Squeeze") else sum(at < axis for at in gone)
        elif kind == "Flatten":
            cut = attribute(node, "axis", 1)
            cut += rank if cut < 0 else 0
            merged = range(cut) if axis < cut else range(cut, rank)
            _require(all(shape[at] == 1 for at in merged if at != axis))
            axis = int(axis >= cut)
        elif kind == "Reshape":
            axis = self._reshaped(node, shape, axis)
        elif kind == "Expand":
            target = self._constant(node, 1)
            _require(len(target) < rank - axis or target[axis - rank] == 1)
            axis += max(len(target) - rank, 0)
        else:
            raise UnprovenError("")
        return Padded(axis, rows)

    def _sliced(self, node: onnx.NodeProto, data: Padded, rank: int) -> Count:
        """Of the padded axis, only the first so many may be taken."""
        axes = [at % rank for at in self._constant(node, 3, range(_product(self._shape(node.input[1]))))]
        if data.axis not in axes:
            return data.rows
        start, end, step = (self._constant(node, at, [1] * len(axes))[axes.index(data.axis)] for at in (1, 2, 4))
        _require(start == 0 and end > 0 and step == 1)
        return Count(data.rows.source, min(data.rows.limit, end))

    def _reshaped(self, node: onnx.NodeProto, shape: Shape, axis: int) -> int:
        """The rows must stay one axis, with as many elements before and after it."""
        copies = not attribute(node, "allowzero")
        wanted = self._constant(node, 1)
        target = tuple(shape[at] if copies and dim == 0 else dim for at, dim in enumerate(wanted))
        if copies and wanted[axis : axis + 1] == [0]:
            result = axis
        else:
            _require(-1 in wanted)
            result = wanted.index(-1)
            _require(_product(shape[axis + 1 :]) == _product(target[result + 1 :]))
        _require(_product(shape[:axis]) == _product(target[:result]))
        return result
