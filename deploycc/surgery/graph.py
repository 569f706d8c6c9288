"""Between ONNX and GraphSurgeon. While a graph is being edited, op nodes have no bodies."""

from itertools import starmap

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from deploycc.ops.body import OPSET, onnx_type
from deploycc.ops.nodes import DOMAIN, attach_bodies
from deploycc.plans.builder import Spec

_IR_VERSION = 10  # GraphSurgeon would write the newest, which runtimes lag behind.


def to_graph(model: onnx.ModelProto) -> gs.Graph:
    graph = gs.import_onnx(model)
    graph.functions.clear()
    return graph


def to_model(graph: gs.Graph, *, static: bool = False) -> onnx.ModelProto:
    """Op nodes that are left get their bodies again."""
    model = gs.export_onnx(graph.cleanup().toposort(), ir_version=_IR_VERSION)
    del model.opset_import[:]
    opset = max(OPSET, graph.opset)  # A user's file may be newer, and cannot always be taken back.
    others = {each.domain: each.version for each in graph.import_domains or () if each.domain not in ("", "ai.onnx")}
    model.opset_import.extend(starmap(onnx.helper.make_opsetid, ({"": opset} | others | {DOMAIN: 1}).items()))
    attach_bodies(model, static=static)
    for function in model.functions:
        function.opset_import[0].version = opset
    return model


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
