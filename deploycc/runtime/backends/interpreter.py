"""The plugin graph on the CPU: our real kernels in Triton's interpreter, the rest in ONNX Runtime.

It makes the same graph as `build-engine` and takes each plugin's fastest layout, so it checks everything
about an engine but TensorRT and the GPU.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from deploycc.bundle.calibration import read_calibration
from deploycc.bundle.manifest import MODEL, Precision
from deploycc.bundle.store import Bundle
from deploycc.data.images import Frame
from deploycc.data.inputs import Arrays, model_inputs
from deploycc.forms.base import Placed
from deploycc.forms.plans import place_by_plans
from deploycc.ops.resize_pad import resize_parameters, resize_plan
from deploycc.plans.interpreter import Interpreter
from deploycc.plans.schema import PLUGIN_NAME, Plan
from deploycc.precision.fp16 import simulate_fp16
from deploycc.precision.nodes import reads
from deploycc.runtime.backends.base import HostBackend
from deploycc.runtime.backends.onnxruntime import Session
from deploycc.surgery.graph import to_graph, to_model
from deploycc.surgery.markers import expose, named_tensors
from deploycc.surgery.passes import lower_for_tensorrt
from deploycc.surgery.plugins import plan_of

PlanRunner = Callable[[Plan, Sequence[NDArray[np.generic]]], Sequence[NDArray[np.generic]]]


class PluginGraph:
    """A graph with plugin nodes, cut at each into pieces that ONNX Runtime can run."""

    def __init__(self, graph: gs.Graph, run_plan: PlanRunner) -> None:
        simulate_fp16(graph)
        graph.cleanup().toposort()
        plugins = [node for node in graph.nodes if node.op == PLUGIN_NAME]
        self._constants = {t.name: t.values for node in plugins for t in node.inputs if isinstance(t, gs.Constant)}
        self._steps: list[Callable[[Arrays], Arrays]] = []
        for is_plugin, run in itertools.groupby(graph.nodes, lambda node: node.op == PLUGIN_NAME):
            if is_plugin:
                self._steps += [partial(_run_plugin, run_plan, plan_of(node), *_names(node)) for node in run]
            else:
                self._steps.append(Session(to_model(_piece(graph, list(run))), simulated=True).run)

    def run(self, inputs: Arrays) -> Arrays:
        """Every tensor that passes between the pieces, the graph's outputs among them."""
        values = self._constants | inputs
        for step in self._steps:
            values.update(step(values))
        return values


def _names(node: gs.Node) -> tuple[list[str], list[str]]:
    return [tensor.name for tensor in node.inputs], [tensor.name for tensor in node.outputs]


def _run_plugin(run_plan: PlanRunner, plan: Plan, inputs: list[str], outputs: list[str], values: Arrays) -> Arrays:
    return dict(zip(outputs, run_plan(plan, [values[name] for name in inputs]), strict=True))


def _piece(graph: gs.Graph, nodes: list[gs.Node]) -> gs.Graph:
    """A copy of consecutive nodes as a graph of their own."""
    members, results = {id(node) for node in nodes}, {tensor.name for tensor in graph.outputs}
    made = {tensor.name: tensor for node in nodes for tensor in node.outputs}
    inputs = {
        tensor.name: tensor
        for node in nodes
        for tensor in reads(node)
        if isinstance(tensor, gs.Variable) and tensor.name and tensor.name not in made
    }
    outputs = [t for t in made.values() if t.name in results or any(id(reader) not in members for reader in t.outputs)]
    return gs.Graph(nodes, [*inputs.values()], outputs, opset=graph.opset).copy()


class InterpreterBackend(HostBackend):
    device = "CPU, Triton's interpreter"

    def __init__(self, bundle: Bundle, precision: Precision | None) -> None:
        manifest = bundle.manifest
        super().__init__(manifest.postprocess)
        self.precision, self.batch_size = precision or "fp32", manifest.limits.max_batch
        graph = to_graph(onnx.load(bundle.file(MODEL)))
        # Stages become outputs only after surgery, which would otherwise keep them in FP32.
        self._outputs, exposed = [tensor.name for tensor in graph.outputs], named_tensors(graph)
        lower_for_tensorrt(graph, self.precision, read_calibration(bundle, self.precision), architectures=())
        self._names = expose(graph, exposed)
        self._interpreter = Interpreter()
        self._graph = PluginGraph(graph, self._interpreter.run)

    def run(self, inputs: Arrays, *, stages: bool = False) -> Arrays:
        values = self._graph.run(inputs)
        return {name: values[self._names[name]] for name in (self._names if stages else self._outputs)}

    def inputs(self, frames: Sequence[Frame]) -> Arrays:
        def resize(frame: Frame) -> NDArray[np.float32]:
            rows = frame.pixels.reshape(len(frame.pixels), -1)
            return self._interpreter.run(resize_plan(frame.resampler), [rows], **resize_parameters(*frame[:3]))[0]

        return model_inputs(frames, [*map(resize, frames)])

    def place(self, frame: Frame, outputs: Arrays) -> Placed:
        return place_by_plans(self._interpreter.run, self.form, outputs, frame.size, frame.source)
