"""Between ONNX and GraphSurgeon. While a graph is being edited, op nodes have no bodies."""

from itertools import starmap

import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.importers.onnx_importer import OnnxImporter

from deploycc.ops.body import OPSET
from deploycc.ops.nodes import DOMAIN, attach_bodies, opset_of

_IR_VERSION = 10  # GraphSurgeon would write the newest, which runtimes lag behind.


def to_graph(model: onnx.ModelProto) -> gs.Graph:
    """`gs.import_onnx` would also read the bodies, which can have ten times the graph's nodes."""
    return OnnxImporter.import_graph(
        model.graph,
        opset=opset_of(model),
        import_domains=model.opset_import,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
    )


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
