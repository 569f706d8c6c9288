"""Export a deployable module to ONNX, with each op as one node and a local function."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import onnx.inliner
import onnxscript
import torch
from onnx.defs import OpSchema
from torch import nn

from deploycc import __version__
from deploycc.bundle.manifest import Preprocess
from deploycc.errors import InputError, first_line
from deploycc.models import input_names
from deploycc.ops import Op
from deploycc.ops.body import OPSET
from deploycc.ops.nodes import ATTRIBUTE, DOMAIN, attach_bodies
from deploycc.plans.builder import Spec


def to_onnx(module: nn.Module, preprocess: Preprocess) -> onnx.ModelProto:
    """Tracing sees shapes only, never pixels, so nothing that an image contains can freeze into the graph."""
    canvas, names = preprocess.typical_canvas(), input_names(module)
    example = (torch.empty(2, 3, *canvas), *(torch.empty(2, 2, dtype=torch.int32) for _ in names[1:]))
    dynamic = torch.export.Dim.DYNAMIC
    axes = {0: "batch"} if preprocess.one_canvas else {0: "batch", 2: "height", 3: "width"}
    try:
        with _quiet():
            shapes = (dict.fromkeys(axes, dynamic), *({0: dynamic} for _ in names[1:]))
            program = torch.export.export(module, example, dynamic_shapes=shapes)
            exported = torch.onnx.export(
                program,
                input_names=names,
                output_names=module.OUTPUTS,  # type: ignore[arg-type]
                opset_version=OPSET,
                custom_translation_table={torch.ops.deploycc.run.default: _op_node},
                verbose=False,
            )
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(
            f"PyTorch cannot export the model's layers for varying image sizes: {first_line(cause)}. The backbone "
            "and the heads must pass `torch.export` and have ONNX operators."
        ) from error
    assert exported
    model = exported.model_proto
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    _tidy(model, axes)
    attach_bodies(model)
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
        type_constraints=[(name, ["tensor(float)", "tensor(int32)"], "") for side in names for name in side],
        attributes=[OpSchema.Attribute(ATTRIBUTE, OpSchema.AttrType.STRING)],
    )
    results = onnxscript.values.Op(onnxscript.values.Opset(DOMAIN, 1), schema.name, schema)(*inputs, **{ATTRIBUTE: op})
    return [results] if count == 1 else results


def _tidy(model: onnx.ModelProto, axes: dict[int, str]) -> None:
    """Name the dynamic axes, and drop the exporter's notes, which hold paths and lines of the user's code."""
    graph = model.graph
    for axis, name in axes.items():
        graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = axes[0]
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
