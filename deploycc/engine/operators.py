"""Before a build, list the nodes that a TensorRT cannot take, each with a cure.

The parser gives its own verdict on every operator, and on the first node that it fails to import. The rules here add
what it finds only while building, or only after that first node.
"""

import math
from collections.abc import Iterator

import onnx

from deploycc.engine.libraries import TITLES, Library, builder_environment, installed
from deploycc.errors import InputError
from deploycc.ops.nodes import op_of
from deploycc.ops.suppression import TENSORRT_MAX_TOP_K
from deploycc.plans.schema import PLUGIN_NAME
from deploycc.surgery.foreign.view import View, attribute, describe, listed, operand, standard, subgraphs, walk
from deploycc.surgery.graph import to_graph, to_model
from deploycc.surgery.markers import bypass_markers
from deploycc.surgery.plugins import insert_plugins
from deploycc.worker import Worker

_BUILT_IN_NMS_CANDIDATES = 5000  # For each image, all classes together. It drops the rest without a word.
_OWN_OP = "Write it with other operators, or as an op of your own (docs/plugins.md)."
_MASK = "Keep shapes fixed: mask with `torch.where` or take a `topk`, in place of indexing by a condition."
_LISTS = "Use tensors in place of lists, or export with `torch.onnx.export(..., dynamo=True)`, which unrolls them."
_FLOAT = "Export the float model, and let `deploycc calibrate` quantize it."
_BITS = "Use boolean tensors for logic, and `*`, `//` or `%` for shifts and masks."
_POOLING = "Make it a plugin: keep it out of loops and branches, with float features of fixed channels."
_CURES = {
    "NonMaxSuppression": "Make it a plugin: keep it out of loops and branches, and let only steps that treat each "
    "row alone follow it, such as indexing and `[:k]` (docs/onnx.md).",
    "RoiAlign": _POOLING,
    "MaxRoiPool": _POOLING,
    "TopK": "Lower k, or call `deploycc.ops.LevelTopK` in the module, and give deploycc the module.",
    "Resize": "Export it with `antialias=False`, or resize before the model.",
    **dict.fromkeys(("NonZero", "Compress", "Unique"), _MASK),
    **dict.fromkeys(("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"), _BITS),
    **dict.fromkeys(("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"), _FLOAT),
    **dict.fromkeys(("ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceEmpty"), _LISTS),
    **dict.fromkeys(("SequenceErase", "SequenceInsert", "SequenceLength", "SequenceMap", "SplitToSequence"), _LISTS),
}


def check_operators(model: onnx.ModelProto, library: Library) -> None:
    """Raise an `InputError` if `library` cannot build the model, which may be portable or have plugin nodes."""
    if any(op_of(node) for node in model.graph.node):
        graph = to_graph(model)
        bypass_markers(graph)
        insert_plugins(graph, architectures=())
        model = to_model(graph)
    nodes = [*walk(model.graph)]
    unknown, errors = _ask_parser(model, library) if (asked := library in installed()) else ([], [])
    faults = [*_known_faults(model.graph, library, parses=asked and not errors)]
    if errors:
        known = {node.op_type for node, _ in faults}
        faults += [(node, "no such operator") for node in nodes if node.op_type in {*unknown} - known]
    unplaced = []
    for name, kind, text in errors:
        if any(node.op_type == kind or not kind for node, _ in faults):
            continue
        if found := [node for node in nodes if node.op_type == kind and name in (node.name, "")]:
            faults += [(node, text) for node in found]
        else:
            unplaced.append(f"- Its parser says: {text}")
    if not faults and not unplaced:
        return

    groups: dict[tuple[str, str], list[str]] = {}
    for node, why in faults:
        groups.setdefault((why, _CURES.get(standard(node), _OWN_OP)), []).append(describe(node))
    lines = [f"- {listed(names)}: {why.rstrip('.')}. {cure}" for (why, cure), names in groups.items()]
    raise InputError("\n".join([f"{TITLES[library]} cannot take these nodes:", *lines, *unplaced]))


def _known_faults(graph: onnx.GraphProto, library: Library, *, parses: bool) -> Iterator[tuple[onnx.NodeProto, str]]:
    """If the model `parses`, the rules on what parsers refuse are out of date for this one."""
    view, rtx = View(graph), library == "tensorrt_rtx"
    for node in graph.node:
        for inner in subgraphs(node):
            yield from _known_faults(inner, library, parses=parses)
        kind = standard(node)
        if rtx and (kind == "NonMaxSuppression" or (kind == "NonZero" and not parses)):
            yield node, "its shape depends on the data, which only full TensorRT builds"
        elif kind == "NonMaxSuppression":
            sizes = (view.shape(node.input[1]) or (None, None))[1:]
            if math.prod(math.inf if size is None else size for size in sizes) > _BUILT_IN_NMS_CANDIDATES:
                yield node, f"TensorRT's own NMS would ignore all but {_BUILT_IN_NMS_CANDIDATES} candidates an image"
        elif kind == "TopK" and (k := (view.values(operand(node, 1)) or [0])[0]) > TENSORRT_MAX_TOP_K:
            yield node, f"k is {k}, and the limit is {TENSORRT_MAX_TOP_K}"
        elif parses:
            continue
        elif kind == "Resize" and attribute(node, "antialias"):
            yield node, "it has no antialiasing"
        elif rtx and kind == "ScatterElements" and attribute(node, "reduction", "none") != "none":
            yield node, "it scatters only without a reduction"


def _ask_parser(model: onnx.ModelProto, library: Library) -> tuple[list[str], list[tuple[str, str, str]]]:
    kinds = {node.op_type for node in walk(model.graph)} - {PLUGIN_NAME}
    with builder_environment(library) as environment, Worker(TITLES[library], environment) as worker:
        return worker.call("deploycc.engine.verdicts:parser_verdicts", library, model.SerializeToString(), kinds)
