"""Recognise a stock export of a whole R-CNN: an NMS feeds RoI pooling, which feeds another NMS."""

from collections import Counter
from collections.abc import Sequence

import onnx

from deploycc.errors import InputError
from deploycc.ops.nodes import DOMAIN
from deploycc.surgery.foreign.view import nested, standard, subgraphs, walk

# ONNX's operators, then those of MMDeploy and MMCV, of TensorRT's plugins, and of Detectron2's Caffe2 export.
_NMS = {
    "NonMaxSuppression",
    *("TRTBatchedNMS", "NMSMatch", "SoftNonMaxSuppression"),
    *("EfficientNMS_TRT", "BatchedNMS_TRT", "BatchedNMSDynamic_TRT"),
    *("GenerateProposals", "BoxWithNMSLimit"),
}
_POOLING = {"RoiAlign", "MaxRoiPool", "MMCVRoiAlign", "MMCVMultiLevelRoiAlign", "PyramidROIAlign_TRT", "RoIAlign"}
_STEPS = (_NMS, _POOLING, _NMS)


def _steps_taken(graph: onnx.GraphProto, taken: dict[str, int], start: int = 0) -> int:
    """How many of the steps lie in turn on a path to the graph's outputs. `taken` says so for each tensor."""
    taken.update(dict.fromkeys((value.name for value in graph.input), start))
    for node in graph.node:
        steps = max((taken.get(name, 0) for name in node.input), default=0)
        steps = max([steps, *(_steps_taken(inner, taken, steps) for inner in subgraphs(node))])
        taken.update(dict.fromkeys(node.output, steps + (steps < len(_STEPS) and node.op_type in _STEPS[steps])))
    return max((taken.get(value.name, 0) for value in graph.output), default=0)


def refuse_stock_rcnn(model: onnx.ModelProto, left: Sequence[onnx.NodeProto] = ()) -> None:
    """Raise if the model is an R-CNN that no engine of fixed shapes can be. `left` are nodes that got no plugin."""
    if _steps_taken(model.graph, {}) < len(_STEPS):
        return
    obstacles = Counter(
        f"{node.domain}::{node.op_type}" if not standard(node) else node.op_type
        for node in walk(model.graph)
        if standard(node) in ("NonZero", "Compress") or not (standard(node) or node.domain == DOMAIN)
    )
    obstacles.update(node.op_type for node in left)
    obstacles.update(
        f"{inner.op_type} inside {node.op_type}"
        for node in model.graph.node
        for inner in nested(node)
        if inner.op_type in _NMS | _POOLING
    )
    if obstacles:
        raise InputError(
            "This is a stock export of a whole R-CNN: proposals, RoI pooling and detections. It cannot be compiled, "
            "as it has custom operators or shapes that depend on the image "
            f"({', '.join(f'{kind} x {count}' for kind, count in obstacles.items())}). "
            "Give deploycc the checkpoint that it was exported from: `deploycc compile model.pth -o BUNDLE`, with "
            "`--config` for a Detectron2 or MMDetection model."
        )
