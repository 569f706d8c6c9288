"""Write the bundle of a module or an ONNX file, and check its graph against the source across the ranges."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import onnx
import onnx_graphsurgeon as gs
import onnxscript.optimizer
import torch

from deploycc import progress
from deploycc.bundle.manifest import MODEL, SURGERY, Origin, TensorManifest
from deploycc.bundle.signature import DType, Input, Output
from deploycc.bundle.store import TensorBundle, describe_file, write_manifest
from deploycc.calibrator.job import calibrate
from deploycc.calibrator.probe import Probe
from deploycc.calibrator.recipe import Recipe
from deploycc.calibrator.statistics import gather_statistics
from deploycc.data.inputs import Arrays
from deploycc.errors import DeployccError, InputError
from deploycc.exporter.to_onnx import trace
from deploycc.files import StrPath, sha256
from deploycc.ops.nodes import lacks_a_body
from deploycc.precision.fp16 import FP16_MAX
from deploycc.sources.resolve import resolve_module
from deploycc.sources.saved import save_module
from deploycc.surgery.affine import fold_affine
from deploycc.surgery.attention import move_nan_guards
from deploycc.surgery.foreign import adopt, normalized, runnable
from deploycc.surgery.graph import to_graph, to_model
from deploycc.tensors import onnx_file
from deploycc.tensors.module import Flat, ModuleSource
from deploycc.tensors.options import Inputs, Normalize, examples_in, parse_input, parse_photos
from deploycc.tensors.runner import load_tensors
from deploycc.tensors.samples import usual_sample
from deploycc.tensors.source import ONNX_FILE, OnnxSource, TensorSource, is_onnx
from deploycc.tensors.verify import TensorReport, verify_runner


class Exported(NamedTuple):
    source: TensorSource
    report: TensorReport | None  # Of the FP32 graph on seeded inputs, if ONNX Runtime can run it.


def write_tensor_bundle(
    folder: Path,
    model: Any,
    inputs: Inputs | None = None,
    *,
    weights: StrPath | None = None,
    normalize: Normalize | None = None,
    bgr: bool = False,
) -> Exported:
    """Fill an empty folder."""
    given, source = inputs or {}, None
    if not isinstance(given, Mapping):
        raise InputError('inputs must give each input by name, as in inputs={"pixels": "1..8,3,224,224"}.')
    examples = examples_in(given)
    if is_onnx(model):
        if weights is not None:
            raise InputError(f"{model} holds its weights, so --weights has no use. Leave it out.")
        with progress.step("Reading the model"):
            graph, tools = onnx_file.read_onnx(Path(model)), f"onnx {onnx.__version__}"
            graph, original = normalized(graph), graph
            onnx_file.check_precision(graph)
            specs = onnx_file.inputs_of(graph, given)
            photos = parse_photos(normalize, bgr, specs)
            origin = Origin(model=Path(model).name, weights_sha256=sha256(Path(model)), saved_as=ONNX_FILE)
            onnx.save(runnable(original), folder / ONNX_FILE)
            del original
            onnx_file.fix_sizes(graph, specs)
    else:
        specs, tools = {name: parse_input(name, value) for name, value in given.items()}, f"torch {torch.__version__}"
        photos = parse_photos(normalize, bgr, specs)
        source, graph, origin = _from_module(folder, model, weights, specs, usual_sample(specs, photos, examples))

    with progress.step("Simplifying the graph"):
        graph, surgery = adopt(graph)
        if source is None:  # PyTorch's exporter has done this. It turns computed weights into constants.
            onnxscript.optimizer.optimize(graph, inline=False)
        graph = _finished(graph, from_module=source is not None)
        onnx.save(graph, folder / MODEL)
    if str(surgery):
        (folder / SURGERY).write_text(f"{surgery}\n", encoding="utf-8")
        progress.note(str(surgery))
    manifest = TensorManifest(
        origin=origin,
        inputs={value.name: _with_symbols(specs[value.name], value) for value in graph.graph.input},
        outputs={value.name: _output(value) for value in graph.graph.output},
        padded=surgery.padded,
        photos=photos,
        files={file.name: describe_file(file, origin.model, tools) for file in sorted(folder.iterdir())},
        engines={},
    )
    write_manifest(folder, manifest)

    source = source or OnnxSource(folder / ONNX_FILE)
    if lacks_a_body(graph):  # Export has said so.
        return Exported(source, None)
    report = verify_runner(load_tensors(TensorBundle(folder, manifest), "onnxruntime", "fp32"), source, None, examples)
    if report.verdict == "mismatch":
        raise DeployccError(
            f"{report}\nSo no bundle was written. If only some shapes differ, the model branches on a size, which "
            "an export cannot follow: narrow the ranges. If all do, look for randomness or state in it."
        )
    _protect_fp16(folder, graph, manifest, usual_sample(specs, photos, examples))
    return Exported(source, report)


def _from_module(
    folder: Path, model: Any, weights: StrPath | None, specs: Mapping[str, Input], sample: Arrays
) -> tuple[TensorSource, onnx.ModelProto, Origin]:
    with progress.step("Loading the model"):
        module, origin = resolve_module(model, weights)
        onnx_file.check_size(sum(tensor.nbytes for tensor in module.parameters()))
        source = ModuleSource(module, [*specs])
        outputs = [*source(sample)]
    with progress.step("Exporting to ONNX"):
        graph = _traced(source.flat, specs, outputs)
    return source, graph, origin.model_copy(update={"saved_as": save_module(module, folder)})


def _traced(flat: Flat, inputs: Mapping[str, Input], outputs: Sequence[str]) -> onnx.ModelProto:
    """Tracing takes a size of 1 for a constant, so it sees at least 2 wherever a size varies."""
    example = tuple(
        torch.zeros(
            [max(axis.usual, 2) if axis.varies else axis.usual for axis in spec.axes],
            dtype=getattr(torch, spec.dtype),
        )
        for spec in inputs.values()
    )
    dynamic = torch.export.Dim.DYNAMIC
    shapes = tuple({at: dynamic for at, axis in enumerate(spec.axes) if axis.varies} for spec in inputs.values())
    cure = "It must pass `torch.export` and have ONNX operators. If it fixes a size, give that axis no range."
    return trace(flat, example, (shapes,), [*inputs], outputs, f"the model for these shapes: {{}}. {cure}")


def _finished(model: onnx.ModelProto, *, from_module: bool) -> onnx.ModelProto:
    """Every node has a name of its own. No op writes an output itself, since FP16 or INT8 would change its type."""
    graph = to_graph(onnx.shape_inference.infer_shapes(model, data_prop=True))
    fold_affine(graph)
    move_nan_guards(graph, from_module=from_module)
    taken = set()
    for number, node in enumerate(graph.nodes):
        node.name = node.name if node.name and node.name not in taken else f"{node.op}@{number}"
        taken.add(node.name)
    for result in graph.outputs:
        if result.inputs and (node := result.inputs[0]).domain:
            inner = gs.Variable(f"{result.name}/op", result.dtype, result.shape)
            node.outputs = [inner if tensor is result else tensor for tensor in node.outputs]
            graph.nodes.append(gs.Node("Identity", f"{result.name}/copy", inputs=[inner], outputs=[result]))
    return to_model(graph)


def _with_symbols(spec: Input, value: onnx.ValueInfoProto) -> Input:
    pairs = zip(spec.axes, value.type.tensor_type.shape.dim, strict=True)
    axes = tuple(axis.model_copy(update={"symbol": dim.dim_param or None}) for axis, dim in pairs)
    return spec.model_copy(update={"axes": axes})


def _output(value: onnx.ValueInfoProto) -> Output:
    if (dtype := onnx_file.dtype_of(value)) not in get_args(DType):
        raise InputError(
            f"The output {value.name} has the type {dtype}. Cast it to one of {', '.join(get_args(DType))}."
        )
    shape = [dim.dim_value if dim.HasField("dim_value") else None for dim in value.type.tensor_type.shape.dim]
    return Output.model_validate({"dtype": dtype, "shape": shape})


def _protect_fp16(folder: Path, model: onnx.ModelProto, manifest: TensorManifest, sample: Arrays) -> None:
    """As for a detector, one sample shows whether FP16 is at risk."""
    statistics = gather_statistics(Probe(model, manifest), [sample])
    if any(each.magnitude > FP16_MAX / Recipe.of(manifest.family).fp16_headroom for each in statistics.values()):
        calibrate(folder, [sample], precision="fp16", guard=False)
        progress.note("Some layers would overflow FP16, and will stay in FP32.")
