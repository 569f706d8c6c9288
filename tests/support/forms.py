"""Run an op in each of its forms."""

import torch
from onnx import helper

from bench.cases import assert_same
from bench.gpu.plans import plan_for
from deploycc.ops.body import OPSET, Body, onnx_type
from deploycc.runtime.backends.onnxruntime import Session


def run_body(op, inputs, static=False):
    g = Body("body", static=static)
    values = [g.value() for _ in inputs]
    feeds = {value.name: tensor.numpy() for value, tensor in zip(values, inputs, strict=True)}
    results = op.body(g, *values)
    graph = helper.make_graph(
        g.nodes,
        "body",
        [helper.make_tensor_value_info(name, onnx_type(x.dtype), [None] * x.ndim) for name, x in feeds.items()],
        [helper.make_empty_tensor_value_info(value.name) for value in results],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    return [*map(torch.from_numpy, Session(model).run(feeds).values())]


def run_kernels(interpreter, op, inputs, variant=0):
    """The interpreter hands out dirty memory, and fails on a write out of range."""
    arrays = interpreter.run(plan_for(op, inputs), [tensor.numpy() for tensor in inputs], variant)
    return [*map(torch.from_numpy, arrays)]


def all_forms(interpreter, op, inputs, variants=(0,), static=True):
    """The reference's outputs, once every other form is found to equal them."""
    expected = op(*inputs)
    assert_same(run_body(op, inputs), expected)
    if static:
        assert_same(run_body(op, inputs, static=True), expected)
    for variant in variants:
        assert_same(run_kernels(interpreter, op, inputs, variant), expected)
    return expected
