"""Decide which RoI pooling and NonMaxSuppression nodes become plugins, and say why the others do not."""

import onnx
from onnx import helper

from deploycc.ops.nodes import DOMAIN, attach_bodies
from deploycc.surgery.foreign.normalize import flattened, upgraded, with_shapes
from deploycc.surgery.foreign.rcnn import refuse_stock_rcnn
from deploycc.surgery.foreign.report import Finding, Report
from deploycc.surgery.foreign.rewriter import ROI_MODES, Rewriter
from deploycc.surgery.foreign.rows import Proof, UnprovenError
from deploycc.surgery.foreign.view import View, attribute, describe, nested, standard, walk
from deploycc.surgery.plugins import refuse_plugin_nodes

_NMS = "NonMaxSuppression"
_KINDS = (_NMS, "RoiAlign", "MaxRoiPool")


def normalized(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with no functions, in our opset or a newer one. A model that is of no use is refused before that work."""
    model = flattened(model)
    refuse_plugin_nodes(node.op_type for node in walk(model.graph))
    refuse_stock_rcnn(model)
    return upgraded(model)


def adopt(model: onnx.ModelProto) -> tuple[onnx.ModelProto, Report]:
    """A portable model that computes the same, but for the padding that the report lists. `model` is not changed."""
    model = normalized(model)
    model = with_shapes(model, fold=any(standard(node) in _KINDS for node in walk(model.graph)))
    graph, view = model.graph, View(model.graph)

    nodes = {node.output[0]: node for node in graph.node if standard(node) in _KINDS}
    reasons = {name: why for name, node in nodes.items() if node.op_type != _NMS and (why := _misfit(node, view))}
    while True:  # An NMS that stays takes no padded rows, so one failure can cause another.
        try:
            proof = Proof(graph, view, {name for name, node in nodes.items() if node.op_type == _NMS} - {*reasons})
            break
        except UnprovenError as error:
            reasons.update(dict.fromkeys(error.sources, str(error)))
    refuse_stock_rcnn(model, [nodes[name] for name in reasons])
    left = [Finding(node=describe(node), detail=reasons[name]) for name, node in nodes.items() if name in reasons]
    left += [
        Finding(node=describe(inner), detail=f"it is inside {describe(node)}, and plugins go only in the main graph")
        for node in graph.node
        for inner in nested(node)
        if standard(inner) in _KINDS
    ]

    if all(entry.domain != DOMAIN for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    report = Report(left=tuple(left))
    if chosen := nodes.keys() - reasons.keys():
        rewriter = Rewriter(graph, view, proof.padded)
        report = Report(replaced=rewriter.replace(chosen), padded=rewriter.finish(), left=report.left)
        model = with_shapes(model)
    attach_bodies(model)
    return model, report


def _misfit(node: onnx.NodeProto, view: View) -> str | None:
    """Why the RoI pooling plugin cannot stand for this node."""
    dtype, shape = view.dtype(node.input[0]), view.shape(node.input[0]) or ()
    if dtype not in ("float32", "float16"):
        return f"its features are {dtype or 'of unknown type'}, and the plugin takes float32 or float16"
    if len(shape) != 4 or shape[1] is None:
        return "the model does not fix the number of channels of its features"
    if attribute(node, "mode", "avg") not in ROI_MODES:
        return f"ONNX has no mode {attribute(node, 'mode')!r}"
    if (mode := attribute(node, "coordinate_transformation_mode")) not in (None, "half_pixel", "output_half_pixel"):
        return f"ONNX has no coordinate mode {mode!r} for it"
    return None
