"""Keep attention in the form that TensorRT fuses.

Before:  Softmax -> Where(IsNaN, 0) -> MatMul(values)     PyTorch's guard for rows that are masked throughout
After:   Softmax -> MatMul(values) -> Where(IsNaN, 0)

Such a row is all NaN, and so is its product, so the result is the same. TensorRT-RTX fails to build the first form.
"""

import numpy as np
import onnx_graphsurgeon as gs

from deploycc.precision.layers import producer, readers


def _mask_with_infinity(scores: gs.Tensor) -> None:
    """PyTorch's exporter masks with the lowest float, so the guard never acts, and a masked row gives the values' mean
    where the module gives zeros."""
    add = producer(scores)
    where = producer(add.inputs[1]) if add and add.op == "Add" else None
    lowest = where.inputs[2] if where and where.op == "Where" else None
    if where and isinstance(lowest, gs.Constant) and (lowest.values == np.finfo(np.float32).min).all():
        where.inputs[2] = gs.Constant(f"{where.outputs[0].name}/masked", np.full_like(lowest.values, -np.inf))


def move_nan_guards(graph: gs.Graph, *, from_module: bool) -> None:
    results = {tensor.name for tensor in graph.outputs}
    for where in [node for node in graph.nodes if node.op == "Where"]:
        (flags, zero, weights), guarded = where.inputs, where.outputs[0]
        test, softmax, users = producer(flags), producer(weights), readers(guarded)
        if not (
            (test and test.op == "IsNaN" and test.inputs[0] is weights)
            and (softmax and softmax.op == "Softmax" and softmax.attrs.get("axis", -1) == -1)
            and (isinstance(zero, gs.Constant) and zero.values.size == 1 and not zero.values.any())
            and (len(users) == 1 and users[0].op == "MatMul" and users[0].inputs[0] is guarded)
            and guarded.name not in results
        ):
            continue
        if from_module:
            _mask_with_infinity(softmax.inputs[0])
        product, result = users[0], users[0].outputs[0]
        raw = gs.Variable(f"{result.name}/unguarded", result.dtype, result.shape)
        product.inputs[0], product.outputs[0] = weights, raw
        lost = gs.Variable(f"{result.name}/nan", flags.dtype, result.shape)
        graph.nodes += [
            gs.Node("IsNaN", inputs=[raw], outputs=[lost]),
            gs.Node("Where", inputs=[lost, zero, raw], outputs=[result]),
        ]
    graph.cleanup().toposort()
