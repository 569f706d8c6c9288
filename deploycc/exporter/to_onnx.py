"""Export a deployable module to ONNX, with each op as one node and a local function."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import onnx.inliner
import onnxscript
import torch
import torchvision  # noqa: F401 (it registers its operators)
from onnx.defs import OpSchema
from torch import nn

from deploycc import __version__
from deploycc.bundle.manifest import Preprocess
from deploycc.errors import DeployccError, InputError, first_line
from deploycc.exporter.user_ops import store_user_ops, warn_of_missing_bodies
from deploycc.models import input_names
from deploycc.ops import Op, torch_op  # noqa: F401 (it registers the operator)
from deploycc.ops.body import OPSET
from deploycc.ops.nodes import ATTRIBUTE, DOMAIN, attach_bodies
from deploycc.ops.suppression import fp32_threshold
from deploycc.plans.builder import Spec

_OP_TYPES = ["tensor(float)", "tensor(int32)", "tensor(int64)", "tensor(float16)", "tensor(int8)"]


def to_onnx(module: nn.Module, preprocess: Preprocess) -> onnx.ModelProto:
    """Tracing sees shapes only, never pixels, so nothing that an image contains can freeze into the graph."""
    canvas, names = preprocess.typical_canvas(), input_names(module)
    example = (torch.empty(2, 3, *canvas), *(torch.empty(2, 2, dtype=torch.int32) for _ in names[1:]))
    dynamic = torch.export.Dim.DYNAMIC
    axes = {0: "batch"} if preprocess.one_canvas else {0: "batch", 2: "height", 3: "width"}
    shapes = (dict.fromkeys(axes, dynamic), *({0: dynamic} for _ in names[1:]))
    refusal = (
        "the model's layers for varying image sizes: {}. The backbone and the heads must pass `torch.export` and "
        "have ONNX operators."
    )
    model = trace(module, example, shapes, names, module.OUTPUTS, refusal)  # type: ignore[arg-type]
    for axis, name in axes.items():
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = axes[0]
    return model


def trace(
    module: nn.Module,
    example: tuple[torch.Tensor, ...],
    shapes: Any,
    inputs: Sequence[str],
    outputs: Sequence[str] | None,
    refusal: str,
    check: Callable[[torch.export.ExportedProgram], None] = lambda program: None,
) -> onnx.ModelProto:
    """`shapes` are `torch.export`'s dynamic shapes. `refusal` ends the message of a failure, with {} for its cause."""
    try:
        with _quiet():
            program = torch.export.export(module, example, dynamic_shapes=shapes)
            check(program)
            store_user_ops(program, trace)
            exported = torch.onnx.export(
                program,
                input_names=inputs,
                output_names=outputs,
                opset_version=OPSET,
                custom_translation_table={
                    torch.ops.deploycc.run.default: _op_node,
                    torch.ops.torchvision.nms.default: _nms_node,
                },
                verbose=False,
            )
    except DeployccError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        # A violated constraint is named only in the lines after the first.
        said = next((line[4:] for line in str(cause).splitlines() if line.startswith("  - ")), first_line(cause))
        raise InputError(f"PyTorch cannot export {refusal.format(said.rstrip('.'))}") from error
    assert exported
    model = exported.model_proto
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    _drop_notes(model)
    attach_bodies(model)
    warn_of_missing_bodies(model)
    return model


def _op_node(inputs: Sequence[Any], op: str) -> Any:
    """Record one node for an op. onnxscript needs a schema for that, and any that fits the node will do."""
    parsed = Op.loads(op)
    count = len(parsed.outputs(*(Spec("float32", tuple(value.shape)) for value in inputs)))
    names = [f"in{i}" for i in range(len(inputs))], [f"out{i}" for i in range(count)]
    formals = ([OpSchema.FormalParameter(name, name) for name in side] for side in names)
    schema = OpSchema(
        type(parsed).__name__,
        DOMAIN,
        1,
        inputs=next(formals),
        outputs=next(formals),
        type_constraints=[(name, _OP_TYPES, "") for side in names for name in side],
        attributes=[OpSchema.Attribute(ATTRIBUTE, OpSchema.AttrType.STRING)],
    )
    results = onnxscript.values.Op(onnxscript.values.Opset(DOMAIN, 1), schema.name, schema)(*inputs, **{ATTRIBUTE: op})
    return [results] if count == 1 else results


def _nms_node(boxes: Any, scores: Any, iou_threshold: float) -> Any:
    """torchvision's NMS exactly. There a box that is inside out overlaps nothing, while ONNX would turn it round."""
    op: Any = onnxscript.opset19
    boxes, scores = (op.Cast(value, to=onnx.TensorProto.FLOAT) for value in (boxes, scores))
    x1, y1, x2, y2 = (op.Slice(boxes, [at], [at + 1], [1]) for at in range(4))
    boxes = op.Where(op.Or(op.Less(x2, x1), op.Less(y2, y1)), op.Constant(value_float=0.0), boxes)
    selected = op.NonMaxSuppression(
        op.Unsqueeze(boxes, [0]),
        op.Unsqueeze(scores, [0, 1]),
        op.Constant(value_ints=[2**63 - 1]),
        op.Constant(value_floats=[fp32_threshold(iou_threshold)]),
    )
    return op.Gather(selected, op.Constant(value_int=2), axis=1)


def _drop_notes(model: onnx.ModelProto) -> None:
    """The exporter's notes hold paths and lines of the user's code."""
    graph = model.graph
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del item.metadata_props[:]
    model.producer_name, model.producer_version = "deploycc", __version__


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's warnings are about its own internals. What it makes is checked afterwards."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
