"""Keep masked attention in the form that TensorRT fuses.

Before:  scores + mask -> Softmax -> Where(IsNaN, 0) -> MatMul(values)      PyTorch's guard for a row that sees nothing
After:   scores + mask -> Softmax -> MatMul(values) -> Where(the mask hides the whole row, 0)

TensorRT-RTX fails to build the first form.
"""

import numpy as np
import onnx_graphsurgeon as gs

from deploycc.precision.layers import producer, readers

_LOWEST = np.finfo(np.float32).min


def _made_by(tensor: gs.Tensor, operator: str) -> gs.Node | None:
    node = producer(tensor)
    return node if node and node.op == operator else None


def move_nan_guards(graph: gs.Graph, *, from_module: bool) -> None:
    """A module masks with minus infinity, but its export with the lowest float, and then the guard would never act."""
    results = {tensor.name for tensor in graph.outputs}

    def emit(operator: str, name: str, dtype: type, *inputs: gs.Tensor | np.generic | list[int]) -> gs.Variable:
        tensors = [
            each if isinstance(each, gs.Tensor) else gs.Constant(f"{name}/{at}", np.array(each))
            for at, each in enumerate(inputs)
        ]
        graph.nodes.append(gs.Node(operator, inputs=tensors, outputs=[made := gs.Variable(name, np.dtype(dtype))]))
        return made

    for where in [node for node in graph.nodes if node.op == "Where"]:
        (flags, zero, weights), guarded = where.inputs, where.outputs[0]
        test, softmax, users = _made_by(flags, "IsNaN"), _made_by(weights, "Softmax"), readers(guarded)
        add = softmax and _made_by(softmax.inputs[0], "Add")
        if not (
            (test and test.inputs[0] is weights)
            and (softmax and softmax.attrs.get("axis", -1) == -1)
            and (add and _made_by(add.inputs[0], "MatMul"))
            and (isinstance(zero, gs.Constant) and zero.values.size == 1 and not zero.values.any())
            and (len(users) == 1 and users[0].op == "MatMul" and users[0].inputs[0] is guarded)
            and guarded.name not in results
        ):
            continue
        product, result, mask = users[0], users[0].outputs[0], add.inputs[1]
        add.inputs[1] = emit("Max", f"{result.name}/mask", np.float32, mask, _LOWEST)  # So that no NaN arises.
        best = emit("ReduceMax", f"{result.name}/best", np.float32, mask, [-1])
        blind = emit("LessOrEqual", f"{result.name}/blind", bool, best, _LOWEST if from_module else np.float32("-inf"))
        product.inputs[0], product.outputs[0] = weights, gs.Variable(f"{result.name}/raw", result.dtype, result.shape)
        graph.nodes.append(gs.Node("Where", inputs=[blind, zero, product.outputs[0]], outputs=[result]))
    graph.cleanup().toposort()
