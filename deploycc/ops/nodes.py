"""How an op appears in ONNX: a node that describes it in one attribute, and a local function as its body."""

import itertools
from typing import Any

import onnx
from onnx import helper

from deploycc.errors import InputError
from deploycc.ops.base import Op
from deploycc.ops.body import OPSET, Body
from deploycc.ops.stored import StoredOp

DOMAIN = "deploycc"
ATTRIBUTE = "op"


def op_of(node: Any) -> Op | None:
    """The op that an ONNX or GraphSurgeon node stands for, if any."""
    if node.domain != DOMAIN:
        return None
    if isinstance(node, onnx.NodeProto):
        text = next((item.s.decode() for item in node.attribute if item.name == ATTRIBUTE), None)
    else:
        text = node.attrs.get(ATTRIBUTE)
    return Op.loads(text) if text else None


def lacks_a_body(model: onnx.ModelProto) -> bool:
    """Whether a user's op has no ONNX form, so that ONNX Runtime cannot run the model."""
    return any(isinstance(op := op_of(node), StoredOp) and not op.function for node in model.graph.node)


def opset_of(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), OPSET)


def attach_bodies(model: onnx.ModelProto, *, static: bool = False) -> None:
    """Give each op node a function of its own, since a body is written for one set of attributes."""
    del model.functions[:]
    numbers = itertools.count()
    for node in model.graph.node:
        if (op := op_of(node)) is None:
            continue
        node.op_type = node.name = f"{op.title}_{next(numbers)}"
        if isinstance(op, StoredOp) and not op.function and not static:
            continue  # Only its plugin can run it.
        g = Body(node.op_type, static=static)
        inputs = [g.value() for _ in node.input]
        try:
            outputs = op.body(g, *inputs)
        except InputError as error:
            raise InputError(f"{op.title} cannot be built without plugins: {error}. Leave out --no-plugins.") from None
        names = [value.name for value in inputs], [value.name for value in outputs]
        opsets = [helper.make_opsetid("", opset_of(model))]  # What bodies use means the same in later opsets.
        model.functions.append(helper.make_function(DOMAIN, node.op_type, *names, g.nodes, opsets, [ATTRIBUTE]))
