"""What calibration finds out about each dense layer: its cost, whether FP16 holds it, and how INT8 hurts it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from deploycc.bundle.calibration import Calibration, Target
from deploycc.calibrator.probe import Probe
from deploycc.calibrator.recipe import Recipe
from deploycc.calibrator.statistics import Distribution
from deploycc.ops import PluginOp
from deploycc.ops.body import Value
from deploycc.ops.nodes import op_of
from deploycc.precision import layers, qdq
from deploycc.precision.fp16 import FP16_MAX
from deploycc.precision.int8_onnxruntime import FUSED
from deploycc.precision.int8_tensorrt import activation_scale
from deploycc.tensors.samples import Sample

Statistics = Mapping[str, Distribution]


def multiply_adds(nodes: Sequence[gs.Node], statistics: Statistics) -> int:
    """Over all the calibration images."""
    total = 0
    for node in nodes:
        shape, transposed = node.inputs[1].shape, node.op == "ConvTranspose"
        # Every element on one side of a layer meets one channel's share of the weights.
        if side := statistics.get((node.inputs if transposed else node.outputs)[0].name):
            total += side.elements * int(np.prod(shape)) // shape[0 if transposed else layers.output_axis(node)]
    return total


def _twin(probe: Probe, node: gs.Node, x: Value, weights: Value) -> Value:
    """The node's own operation on other inputs, without its bias."""
    return probe.g.emit(node.op, x, weights, **node.attrs)


def find_overflows(
    new_probe: Callable[[], Probe], statistics: Statistics, samples: Sequence[Sample], headroom: float
) -> dict[str, str]:
    """The tensors and weights that FP16 cannot hold, each with the reason."""
    limit = FP16_MAX / headroom
    wide = {name: f"values reach {each.magnitude:.3g}" for name, each in statistics.items() if each.magnitude > limit}
    # A GPU may also sum in FP16, and a partial sum can overflow where the total does not. None exceeds the larger
    # of the positive and the negative products' totals. That is measured only where a cheap bound allows trouble.
    probe, suspects = new_probe(), False
    for name, nodes in layers.dense_layers(probe.graph).items():
        weights = np.abs(nodes[0].inputs[1].values)
        if weights.max() > FP16_MAX:
            wide[name] = f"weights reach {weights.max():.3g}"
        gain = (
            np.moveaxis(weights, layers.output_axis(nodes[0]), 0)
            .reshape(weights.shape[layers.output_axis(nodes[0])], -1)
            .sum(1)
            .max()
        )
        for node in nodes:
            if (seen := statistics.get(node.inputs[0].name)) and seen.magnitude * gain > limit:
                g, x, w, suspects = probe.g, probe.value(node.inputs[0]), probe.value(node.inputs[1]), True
                one_sided = (_twin(probe, node, g.Abs(x), g.Abs(w)) + g.Abs(_twin(probe, node, x, w))) * 0.5
                probe.measure(name, node.outputs[0], g.ReduceMax(one_sided, keepdims=0))
    largest: dict[str, float] = defaultdict(float)
    for name, (value,) in probe.run(samples, "Measuring partial sums") if suspects else ():
        largest[name] = max(largest[name], float(value))
    return {name: f"partial sums can reach {value:.3g}" for name, value in largest.items() if value > limit} | wide


def overflow_of(nodes: Sequence[gs.Node], wide: Mapping[str, str]) -> str | None:
    return next((wide[t.name] for node in nodes for t in (*node.inputs, *node.outputs) if t.name in wide), None)


def _is_last(tensor: gs.Tensor) -> bool:
    """Whether no dense layer comes between the tensor and a decoding op or an output."""
    for node in layers.readers(tensor):
        op = op_of(node)
        # An op that only hands features on, as RoIAlign does, has no count or scores beside them.
        decodes = isinstance(op, PluginOp) and len(node.outputs) > 1
        if node.op in layers.DENSE or not (decodes or all(map(_is_last, node.outputs))):
            return False
    return True


def why_not_int8(nodes: Sequence[gs.Node], target: Target, statistics: Statistics, recipe: Recipe) -> str | None:
    node, shape = nodes[0], nodes[0].inputs[1].shape
    groups = node.attrs.get("group", 1)
    if any(each.inputs[0].name not in statistics for each in nodes):
        return "no image gave it a real row, such as a detection, so it has no range"
    if len({layers.output_axis(each) for each in nodes}) > 1:
        return "layers that share its weights read them along different axes"
    if recipe.keep_last_layers and all(_is_last(each.outputs[0]) for each in nodes):
        return "it is the last layer of a head"
    if min(shape[0], shape[1] * groups) < recipe.min_channels:
        return f"it has fewer than {recipe.min_channels} input or output channels"
    if (node.op not in FUSED and (target == "onnxruntime" or groups > 1)) or (node.op == "MatMul" and len(shape) > 2):
        return f"there is no INT8 kernel for this {node.op}"
    return None


def measure_sensitivity(
    probe: Probe, names: Sequence[str], calibration: Calibration, samples: Sequence[Sample]
) -> dict[str, float]:
    """For each layer in INT8 alone: the error that it adds, as a share of its result, both root-mean-square.

    The result includes the residual sum, so a branch that adds little counts for little. This is the noise that a
    layer puts into the network, not its effect on AP, which only the guard measures: it costs one run for all layers.
    """
    g, found = probe.g, layers.dense_layers(probe.graph)
    for name in names:
        steps = qdq.symmetric_scale(qdq.weight_magnitudes(found[name][0]))
        rounded = g.DequantizeLinear(
            qdq.round_weights(found[name][0], steps), steps, axis=layers.output_axis(found[name][0])
        )
        for node in found[name]:
            step, x = activation_scale(calibration, node.inputs[0].name), probe.value(node.inputs[0])
            coarse = g.DequantizeLinear(g.QuantizeLinear(x, step, np.int8(0)), step)
            twin = g.emit(node.op, coarse, rounded, *map(probe.value, node.inputs[2:]), **node.attrs)
            sums = (twin - probe.value(node.outputs[0]), probe.value(layers.after(node.outputs[0], "Add")))
            probe.measure(name, node.outputs[0], *(g.ReduceSumSquare(part, keepdims=0) for part in sums))
    totals = {name: np.zeros(2) for name in names}
    for name, values in probe.run(samples, "Measuring each layer's sensitivity"):
        totals[name] += values
    return {name: float(np.sqrt(noise / signal)) if signal else 0.0 for name, (noise, signal) in totals.items()}
