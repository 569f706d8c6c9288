"""Read an ONNX file from anywhere, and settle its inputs."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from deploycc.bundle.signature import Input
from deploycc.errors import InputError, first_line
from deploycc.ops.nodes import DOMAIN
from deploycc.tensors.options import Inputs, parse_input

_QUANTIZED = frozenset(
    {"ConvInteger", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"}
)
_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def dtype_of(value: onnx.ValueInfoProto) -> str:
    if not (kind := value.type.tensor_type.elem_type):
        raise InputError(f"{value.name} is not a tensor, and an engine has nothing else. Export the model without it.")
    return onnx.helper.tensor_dtype_to_np_dtype(kind).name


def read_onnx(path: Path) -> onnx.ModelProto:
    """With its external data, which onnx reads only from the file's own folder."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError, OSError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read as ONNX: {first_line(error).rstrip('.')}. Copy it again, with its data files."
        ) from None
    if not model.graph.node:
        raise InputError(f"{path} holds no ONNX graph. Copy or export it again.")
    check_size(sum(len(tensor.raw_data) for tensor in model.graph.initializer))
    return model


def check_size(weight_bytes: int) -> None:
    if weight_bytes >= onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError(
            f"The model has {weight_bytes / 2**30:.1f} GiB of weights, and a bundle holds under 2. Split it."
        )


def inputs_of(model: onnx.ModelProto, given: Inputs) -> dict[str, Input]:
    """What the file fixes needs no option."""
    values = {value.name: value for value in model.graph.input}
    if unknown := given.keys() - values.keys():
        raise InputError(f"The model has no input {', '.join(sorted(unknown))}. It takes {', '.join(values)}.")
    inputs, missing = {}, []
    for name, value in values.items():
        dtype, ranked = dtype_of(value), value.type.tensor_type.HasField("shape")
        sizes = [
            dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in value.type.tensor_type.shape.dim
        ]
        if name not in given and (not ranked or any(isinstance(size, str) for size in sizes)):
            shape = ",".join("LEAST..MOST" if isinstance(size, str) else str(size) for size in sizes) or "SHAPE"
            missing.append(f"--input {name}={shape} for [{', '.join(map(str, sizes))}]")
            continue
        inputs[name] = spec = parse_input(name, given.get(name, sizes), dtype)
        fits = len(sizes) == len(spec.axes) and all(
            isinstance(size, str) or str(size) == str(axis) for size, axis in zip(sizes, spec.axes, strict=True)
        )
        if spec.dtype != dtype or (ranked and not fits):
            raise InputError(
                f"The file's input {name} is [{', '.join(map(str, sizes))}] {dtype}, which does not allow {spec}. "
                "Keep to what it fixes, or export it again with dynamic axes."
            )
    if missing:
        raise InputError(f"The file leaves sizes open, and an engine needs their ranges. Give {'; '.join(missing)}.")
    return inputs


def check_precision(model: onnx.ModelProto) -> None:
    kind = None
    if any(node.op_type in _QUANTIZED for node in model.graph.node):
        kind = "quantized"
    elif any(tensor.data_type in _HALVES for tensor in model.graph.initializer):
        kind = "in 16-bit floats"
    if kind:
        raise InputError(
            f"The model is already {kind}. Give the FP32 model: deploycc makes FP16 and INT8 from it, and checks them."
        )


def fix_sizes(model: onnx.ModelProto, inputs: dict[str, Input]) -> None:
    """Write in the sizes that `inputs` fix. Exporters leave their example's on other tensors, so those go."""
    graph = model.graph
    for value in graph.input:
        dims = value.type.tensor_type.shape.dim
        for at, axis in enumerate(inputs[value.name].axes):
            dim = dims[at] if at < len(dims) else dims.add()
            if not axis.varies:
                dim.dim_value = axis.least
            elif not dim.dim_param.isidentifier():
                dim.dim_param = f"{value.name}_{at}"
    if not any(node.domain == DOMAIN for node in graph.node):  # Nothing could infer the shapes around our ops again.
        del graph.value_info[:]
        for dim in (dim for value in graph.output for dim in value.type.tensor_type.shape.dim):
            dim.Clear()
