"""Make a traced model independent of its owner's code: each of the user's ops becomes a `StoredOp`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from deploycc import progress
from deploycc.errors import DeployccError, InputError, first_line
from deploycc.ops import Op, PluginOp
from deploycc.ops.body import Body
from deploycc.ops.nodes import op_of
from deploycc.ops.stored import StoredOp
from deploycc.ops.torch_op import executed_by, results_of, spec_of
from deploycc.plans.builder import Spec
from deploycc.plans.compile import KNOWN_ARCHITECTURES, compile_plans
from deploycc.plans.schema import Plan
from deploycc.plans.sources import USER, hand_over

Trace = Callable[..., onnx.ModelProto]  # `to_onnx.trace`, which calls this module.


def store_user_ops(program: torch.export.ExportedProgram, trace: Trace) -> None:
    """Edits the program in place."""
    stored: dict[str, str] = {}
    for module in program.graph_module.modules():
        if not isinstance(module, torch.fx.GraphModule):
            continue
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.deploycc.run.default):
            inputs, text = node.args
            if not (op := Op.loads(text)).built_in:
                tensors = [source.meta["val"] for source in inputs]
                if (key := f"{text} {[*map(spec_of, tensors)]}") not in stored:
                    stored[key] = _store(op, tensors, trace).dumps()
                node.update_arg(1, stored[key])
        if stored:
            module.recompile()


def warn_of_missing_bodies(model: onnx.ModelProto) -> None:
    for op in {op.name: op for op in map(op_of, model.graph.node) if isinstance(op, StoredOp)}.values():
        if not op.function:
            (warnings.warn if progress.console.quiet else progress.note)(
                f"{op.name} has no ONNX form. {op.why_no_function}. Engines with plugins can still be built. But the "
                "onnxruntime backend, INT8, --no-plugins, and export's checks of the graph and of FP16's range need a "
                "reference that exports, or a `body` (docs/plugins.md). Run `deploycc verify` on a GPU."
            )


def _store(op: Op, tensors: Sequence[Tensor], trace: Trace) -> StoredOp:
    name = type(op).__name__
    if not isinstance(op, PluginOp):
        raise InputError(f"The op {name} must be a subclass of `deploycc.ops.PluginOp`.")
    half = op.half_inputs(len(tensors))
    traced = tuple(
        Spec(dtype, tuple(dim if isinstance(dim, int) else None for dim in shape))
        for dtype, shape in map(spec_of, tensors)
    )

    def with_halves(positions: range) -> tuple[Spec, ...]:
        return tuple(
            spec._replace(dtype="float16" if at in positions else "float32") if "float" in spec.dtype else spec
            for at, spec in enumerate(traced)
        )

    choices = dict.fromkeys([traced, with_halves(range(0)), with_halves(half)])
    try:
        recorded = [_sealed(op.plan(*specs)) for specs in choices]
    except DeployccError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} cannot record its launches: {first_line(error).rstrip('.')}. A size that varies is symbolic "
            "there, and takes only +, -, *, // and `ceil_div`. If the op needs a number, give that axis no range."
        ) from error
    # The kernels' source will not be there when an engine is built, so compile for every GPU now.
    plans = compile_plans(recorded, sorted(KNOWN_ARCHITECTURES), name)
    form: dict[str, Any]
    if type(op).body is not Op.body:
        form = {"function": _written(op, len(tensors)).SerializeToString()}
    else:
        try:
            form = {"function": _derived(op, tensors, trace).SerializeToString()}
        except InputError as error:
            form = {"why_no_function": str(error).split(". ")[0].rstrip(".")}  # The rest is advice on `torch.export`.
    return StoredOp(
        name=name,
        origin=op.dumps(),
        plans=tuple(plans),
        half=(half.start, half.stop, half.step),
        half_first=op.starts_half,
        **form,
    )


def _sealed(plan: Plan) -> Plan:
    """The plan with no module's name in it."""
    kernels = tuple(
        kernel if kernel.source.startswith(USER) else kernel.model_copy(update={"source": hand_over(kernel.source)})
        for kernel in plan.kernels
    )
    return plan.model_copy(update={"kernels": kernels})


def _written(op: Op, count: int) -> onnx.FunctionProto:
    g = Body("body")
    inputs = [g.value() for _ in range(count)]
    outputs = op.body(g, *inputs)
    return onnx.FunctionProto(input=[v.name for v in inputs], output=[v.name for v in outputs], node=g.nodes)


class _Reference(nn.Module):
    def __init__(self, op: Op) -> None:
        super().__init__()
        self._op = op

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with executed_by(results_of):  # Ops that the reference calls are spelled out too.
            return tuple(results_of(self._op, inputs))


def _derived(op: Op, tensors: Sequence[Tensor], trace: Trace) -> onnx.FunctionProto:
    """The reference in ONNX, for all the sizes that the model may give it."""

    def example_size(dim: Any) -> int:
        return dim if isinstance(dim, int) else max(dim.node.hint or 0, 2)

    example = tuple(torch.empty([*map(example_size, t.shape)], dtype=t.dtype) for t in tensors)
    varying = [[axis for axis, dim in enumerate(t.shape) if not isinstance(dim, int)] for t in tensors]
    shapes = (tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in varying),)

    def check_ranges(program: torch.export.ExportedProgram) -> None:
        """A branch on a size does not fail the trace. It narrows the sizes that the trace holds for."""
        own = program.graph.find_nodes(op="placeholder")[-len(tensors) :]
        for node, tensor, axes in zip(own, tensors, varying, strict=True):
            for axis in axes:
                held, needed = _range(node.meta["val"].shape[axis]), _range(tensor.shape[axis])
                if held.lower > max(needed.lower, 2) or held.upper < needed.upper:
                    raise ValueError("it branches on a size that varies")

    names = [f"input{at}" for at in range(len(tensors))]
    graph = trace(_Reference(op), example, shapes, names, None, "its reference: {}.", check_ranges).graph
    if custom := next((node for node in graph.node if node.domain), None):
        raise InputError(f"Its reference needs the custom operator {custom.op_type}.")
    constants = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer]
    return onnx.FunctionProto(input=names, output=[v.name for v in graph.output], node=[*constants, *graph.node])


def _range(dim: Any) -> Any:
    return dim.node.shape_env.bound_sympy(dim.node.expr)
