"""Small things that the passes ask of GraphSurgeon's nodes and tensors."""

import numpy as np
import onnx_graphsurgeon as gs

from deploycc.ops.body import onnx_type
from deploycc.plans.builder import Spec


def reads(node: gs.Node) -> list[gs.Tensor]:
    """A node's inputs, and what its subgraphs, such as a loop's body, take from outside."""
    found = list(node.inputs)
    for inner in node.attrs.values():
        if isinstance(inner, gs.Graph):
            own = {tensor.name for tensor in inner.inputs} | {t.name for each in inner.nodes for t in each.outputs}
            used = (*inner.outputs, *(tensor for each in inner.nodes for tensor in reads(each)))
            found += [tensor for tensor in used if tensor.name not in own]
    return found


def spec_of(tensor: gs.Tensor) -> Spec:
    shape = tuple(dim if isinstance(dim, int) else None for dim in tensor.shape)
    return Spec(np.dtype(tensor.dtype).name, shape)


def cast_node(source: gs.Tensor, target: gs.Tensor) -> gs.Node:
    return gs.Node("Cast", f"{target.name}/cast", {"to": onnx_type(target.dtype)}, [source], [target])
