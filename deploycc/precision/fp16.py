"""Run the dense layers in FP16.

Before:  normalise -> Conv -> Relu -> ... -> op -> Sigmoid                  all FP32
After:   normalise -> Cast -> Conv -> Relu -> ... -> op -> Cast -> Sigmoid   FP16 between the casts

FP16 starts at each convolution or matrix product, and follows the data through operators that are safe in it.
Everything else is FP32: sums and normalisations, which could overflow, probabilities, and every coordinate.
"""

from collections.abc import Collection

import numpy as np
import onnx_graphsurgeon as gs

from deploycc.ops import Marker
from deploycc.ops.nodes import op_of
from deploycc.precision.layers import DENSE
from deploycc.precision.nodes import cast_node, reads, spec_of

_STARTERS = DENSE | {"DequantizeLinear", "QuantizeLinear"}  # A scale has the type of the values beside it.
_FOLLOWERS = frozenset(
    "Add AveragePool Clip Concat DepthToSpace Expand Flatten Gather GatherElements GatherND HardSigmoid HardSwish "  # noqa: SIM905
    "Identity LeakyRelu Max MaxPool Min Mul PRelu Pad Relu Reshape Resize Slice SpaceToDepth Split Squeeze Sub "
    "Transpose Unsqueeze".split()
)
_ARITHMETIC = frozenset({"Add", "Mul", "Sub"})  # After the last dense layer these decode, and so make coordinates.
_MASKING = frozenset(
    {"Add", "Concat", "ConstantOfShape", "Expand", "Gather", "Mul", "Pad", "Slice", "Sub", "Tile", "Where"}
)
_BOUNDED = _STARTERS | {"Exp", "Sigmoid", "Softmax", "Tanh"}  # A mask has done its work by here.
FP16_MAX = float(np.finfo(np.float16).max)


def _is(tensor: gs.Tensor, *dtypes: type) -> bool:
    return any(tensor.dtype is not None and tensor.dtype == np.dtype(dtype) for dtype in dtypes)


def _fits(tensor: gs.Tensor) -> bool:
    return not isinstance(tensor, gs.Constant) or bool((np.abs(tensor.values) <= FP16_MAX).all())


def half_candidates(graph: gs.Graph) -> list[gs.Tensor]:
    """The activations that `to_fp16` would hold in FP16, in a graph that it has not yet converted."""
    trial = graph.copy()
    to_fp16(trial)
    halves = {name.removesuffix("/float16") for name, tensor in trial.tensors().items() if _is(tensor, np.float16)}
    return [t for name, t in graph.tensors().items() if name in halves and isinstance(t, gs.Variable)]


def _feeding_dense_layers(graph: gs.Graph) -> set[str]:
    """The tensors that a dense layer, or an input that an op takes in FP16, depends on."""
    feeding: set[str] = set()
    for node in reversed(graph.nodes):
        op = op_of(node)
        if node.op in _STARTERS or any(tensor.name in feeding for tensor in node.outputs):
            feeding.update(tensor.name for tensor in node.inputs)
        elif op and not isinstance(op, Marker):
            feeding.update(node.inputs[at].name for at in op.half_inputs(len(node.inputs)))
    return feeding


def _masked(graph: gs.Graph) -> set[str]:
    """The tensors that may hold a constant too large for FP16, such as an attention mask's stand-in for minus infinity.

    In FP16 it would be infinite, and give NaN when multiplied by zero or when it fills a row. No sample need show it.
    """
    masked: set[str] = set()
    for node in graph.nodes:
        constants = [tensor for tensor in (*node.inputs, *node.attrs.values()) if isinstance(tensor, gs.Constant)]
        huge = node.op in _MASKING and not all(_fits(each) for each in constants if _is(each, np.float32))
        if not node.domain and node.op not in _BOUNDED and (huge or any(t.name in masked for t in node.inputs)):
            masked.update(tensor.name for tensor in node.outputs if _is(tensor, np.float32))
    return masked


def to_fp16(graph: gs.Graph, wide: Collection[str] = ()) -> None:
    """A node that reads or writes one of the `wide` tensors stays FP32."""
    converted: dict[tuple[str, type], gs.Tensor] = {}

    def convert(node: gs.Node, position: int, dtype: type) -> None:
        tensor = node.inputs[position]
        if _is(tensor, dtype):
            return
        if (key := (tensor.name, dtype)) not in converted:
            name = f"{tensor.name}/{np.dtype(dtype)}"
            if isinstance(tensor, gs.Constant):
                converted[key] = gs.Constant(name, tensor.values.astype(dtype))
            else:
                converted[key] = gs.Variable(name, np.dtype(dtype), tensor.shape)
                graph.nodes.append(cast_node(tensor, converted[key]))
        node.inputs[position] = converted[key]

    # A subgraph, such as a loop's body, stays FP32, and so must what it reads.
    captured = (tensor for node in graph.nodes for tensor in reads(node)[len(node.inputs) :])
    results, feeding = {tensor.name for tensor in (*graph.outputs, *captured)}, _feeding_dense_layers(graph)
    wide = {*wide, *_masked(graph)}
    for node in list(graph.nodes):
        op = op_of(node)
        floats = [at for at, tensor in enumerate(node.inputs) if _is(tensor, np.float32, np.float16)]
        if op:
            allowed = [at for at in floats if at in op.half_inputs(len(node.inputs))]
        elif node.op in _ARITHMETIC and node.outputs[0].name not in feeding:
            allowed = []
        elif node.op in _STARTERS or node.op in _FOLLOWERS:
            allowed = floats[:1] if node.op == "Resize" else floats  # Resize's scales are always FP32.
        else:
            allowed = []
        half = (
            (node.op in _STARTERS or (op and op.starts_half) or any(_is(node.inputs[at], np.float16) for at in allowed))
            and not any(tensor.name in wide for tensor in (*node.inputs, *node.outputs))
            and bool(allowed)
            and all(_fits(node.inputs[at]) for at in allowed)
            and (op is not None or results.isdisjoint(tensor.name for tensor in node.outputs))
        )
        if not isinstance(op, Marker) and node.op != "Shape":
            for at in floats:
                convert(node, at, np.float16 if half and at in allowed else np.float32)
        if op:
            for tensor, spec in zip(node.outputs, op.outputs(*map(spec_of, node.inputs)), strict=True):
                tensor.dtype = np.dtype(spec.dtype)
        elif half:
            for tensor in node.outputs:
                tensor.dtype = np.dtype(np.float16) if _is(tensor, np.float32) else tensor.dtype


def simulate_fp16(graph: gs.Graph) -> None:
    """For the CPU, which has no FP16 arithmetic: each FP16 layer computes in FP32 and rounds its result.

    Left to itself, ONNX Runtime would also compute in FP32, but without rounding between the layers.
    """
    for node in list(graph.nodes):
        if node.op in ("Cast", "Shape") or node.domain:  # Ops round their own results.
            continue
        for tensors in (node.inputs, node.outputs):
            for at, tensor in enumerate(tensors):
                if not _is(tensor, np.float16):
                    continue
                name = f"{node.name}/{tensor.name}/{at}"
                if isinstance(tensor, gs.Constant):
                    tensors[at] = gs.Constant(name, tensor.values.astype(np.float32))
                else:
                    tensors[at] = wide = gs.Variable(name, np.dtype(np.float32), tensor.shape)
                    graph.nodes.append(cast_node(tensor, wide) if tensors is node.inputs else cast_node(wide, tensor))
