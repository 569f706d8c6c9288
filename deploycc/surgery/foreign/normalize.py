"""Bring a model to the form that the other passes expect, without changing what it computes."""

import onnx
import onnx.inliner
import onnx.version_converter
from onnx import helper

from deploycc.errors import InputError, first_line
from deploycc.ops.body import OPSET
from deploycc.ops.nodes import DOMAIN, opset_of
from deploycc.surgery.foreign.view import View, attribute, describe, listed, operand, standard, walk

_IR_VERSION = 10
_RUNTIME_DOMAINS = ("ai.onnx", "com.microsoft")
_LAST_POOLING_OPSET = 21  # The next only adds types, but ONNX Runtime has no RoI pooling for it.


def flattened(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with local functions inlined and weights that are not inputs. Our own ops' nodes lose their bodies."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    theirs = [function for function in result.functions if function.domain != DOMAIN]
    del result.functions[:]
    if theirs:
        result.functions.extend(theirs)
        result = onnx.inliner.inline_local_functions(result)
    weights = {tensor.name for tensor in result.graph.initializer}
    inputs = [value for value in result.graph.input if value.name not in weights]
    del result.graph.input[:]
    result.graph.input.extend(inputs)
    result.ir_version = max(result.ir_version, _IR_VERSION)
    return result


def _converted(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    try:
        return onnx.version_converter.convert_version(model, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise InputError(
            f"The model has opset {opset_of(model)}, and ONNX cannot convert it to {opset}: {first_line(error)}. "
            f"Export it again with opset {opset}."
        ) from None


def runnable(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model as ONNX Runtime can load it, which is usually as it is."""
    local = {(function.domain, function.name) for function in model.functions}
    custom = [
        describe(node)
        for node in walk(model.graph)
        if not (standard(node) or node.domain.startswith(_RUNTIME_DOMAINS) or (node.domain, node.op_type) in local)
    ]
    if custom:
        raise InputError(
            f"The model has custom operators, whose code is not in the file: {listed(custom)}. Export it for standard "
            "ONNX, or give deploycc the module, with each as an op of your own (docs/plugins.md)."
        )
    return _with_pooling(model)


def _with_pooling(model: onnx.ModelProto) -> onnx.ModelProto:
    nodes = (*walk(model.graph), *(node for function in model.functions for node in function.node))
    if opset_of(model) > _LAST_POOLING_OPSET and any(standard(node) in ("RoiAlign", "MaxRoiPool") for node in nodes):
        return _converted(flattened(model), _LAST_POOLING_OPSET)
    return model


def upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """In the opset that ops' bodies and quantization need, unless the model's own is newer."""
    if (opset := opset_of(model)) >= OPSET:
        return _with_pooling(model)
    model = _converted(model, OPSET)
    if opset < 11:
        _keep_old_resizing(model.graph)
    return model


def _keep_old_resizing(graph: onnx.GraphProto) -> None:
    """Before opset 11, ONNX Runtime's Resize rounds down where it enlarges, and up where it shrinks."""
    view = View(graph)
    for node in walk(graph):
        if standard(node) != "Resize":
            continue
        scales, mode = view.values(operand(node, 2)) or [1], attribute(node, "mode", "nearest")
        if mode == "nearest" and min(scales) < 1 < max(scales):
            raise InputError(
                f"In opset 10, {describe(node)} shrinks one axis and enlarges another, which later opsets round "
                f"differently. Export the model again with opset {OPSET}."
            )
        rounding = "ceil" if min(scales) < 1 else "floor"
        settings = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        del node.attribute[:]
        node.attribute.extend(helper.make_attribute(*setting) for setting in settings.items())


def with_shapes(model: onnx.ModelProto, *, fold: bool = False) -> onnx.ModelProto:
    """With `fold`, small computations on constants are done first, since exporters compute even an axis."""
    if fold:
        import onnxscript.optimizer

        onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True)
        onnxscript.optimizer.remove_unused_nodes(model)
    return onnx.shape_inference.infer_shapes(model, data_prop=True)
