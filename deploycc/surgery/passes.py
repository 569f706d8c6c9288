"""The passes from the portable model to the graph that TensorRT builds, or that the CPU runs, in order."""

from collections.abc import Callable, Sequence
from functools import partial

import onnx
import onnx.inliner
import onnx_graphsurgeon as gs

from deploycc.bundle.calibration import Calibration
from deploycc.bundle.manifest import Precision
from deploycc.ops import Stage
from deploycc.precision.fp16 import simulate_fp16, to_fp16
from deploycc.precision.int8_onnxruntime import quantize_for_onnxruntime
from deploycc.precision.int8_tensorrt import quantize_for_tensorrt
from deploycc.surgery.channels_last import flatten_channels_last
from deploycc.surgery.graph import to_graph, to_model
from deploycc.surgery.group_norm import sum_groups_in_steps
from deploycc.surgery.markers import bypass_markers
from deploycc.surgery.plugins import insert_plugins
from deploycc.surgery.winograd import use_winograd


def _apply(graph: gs.Graph, *passes: tuple[bool, Callable[[gs.Graph], None]]) -> None:
    for applies, edit in passes:
        if applies:
            edit(graph)
            graph.toposort()


def lower_for_tensorrt(
    graph: gs.Graph,
    precision: Precision,
    calibration: Calibration,
    architectures: Sequence[int],
    *,
    plugins: bool = True,
) -> None:
    _apply(
        graph,
        (True, bypass_markers),
        (precision.startswith("int8"), partial(quantize_for_tensorrt, calibration=calibration, plugins=plugins)),
        (precision != "fp32", partial(to_fp16, wide=calibration.wide)),
        (plugins, partial(insert_plugins, architectures=architectures)),
    )


def lower_for_cpu(graph: gs.Graph, precision: Precision, calibration: Calibration) -> None:
    """`fp16` and `int8-tensorrt` reproduce an engine's arithmetic. `int8` is for speed on the CPU itself."""
    simulated = precision in ("fp16", "int8-tensorrt")
    _apply(
        graph,
        (True, partial(bypass_markers, kind=Stage)),
        (precision == "int8", partial(quantize_for_onnxruntime, calibration=calibration)),
        (precision == "int8", flatten_channels_last),
        (precision == "int8-tensorrt", partial(quantize_for_tensorrt, calibration=calibration)),
        (simulated, partial(to_fp16, wide=calibration.wide)),
        (simulated, simulate_fp16),
    )


def cpu_model(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """The FP32 model in a form that suits the CPU, if it has convolutions or GroupNorms to rewrite."""
    graph = to_graph(model)
    flatten_channels_last(graph)
    fast = to_model(graph)
    return fast if sum_groups_in_steps(fast) | use_winograd(fast) else None


def engine_model(
    model: onnx.ModelProto,
    precision: Precision,
    calibration: Calibration,
    architectures: Sequence[int],
    *,
    plugins: bool,
) -> onnx.ModelProto:
    """Without plugins, each op is spelled out in the standard operators that every TensorRT builds."""
    graph = to_graph(model)
    lower_for_tensorrt(graph, precision, calibration, architectures, plugins=plugins)
    result = to_model(graph, static=True)
    return onnx.inliner.inline_local_functions(result) if result.functions else result
