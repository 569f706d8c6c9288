"""A bundle's time by stage and by plugin, from ONNX Runtime's profiler or TensorRT's."""

import json
import statistics
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from deploycc.benchmark.job import Job
from deploycc.benchmark.report import Profile, Stage
from deploycc.benchmark.stages import GLUE, Label, Stages
from deploycc.benchmark.timing import take_turns, timed, wall_clock
from deploycc.bundle.calibration import INT8_CPU_MODEL
from deploycc.bundle.manifest import CPU_MODEL, MODEL
from deploycc.engine.libraries import import_library
from deploycc.runtime.backends.onnxruntime import inference_session, session_options

Sample = tuple[Label, str, float]  # A stage, an operator or layer within it, and its mean milliseconds an input.
_FUSED: Label = ("fused layers", "dense")  # TensorRT's compiler names these after no node.
_REFORMATS: Label = ("reformatting", "reformat")
_SHOWN_OPERATORS = 6


def profile(loaded: Any, job: Job, seconds: float = 1) -> Profile | None:
    """Mean times over the job's inputs. None for a backend that has no profiler, or only simulates its precision."""
    on_gpu = loaded.backend == "tensorrt"
    if not on_gpu and (loaded.backend != "onnxruntime" or loaded.precision not in ("fp32", "int8")):
        return None
    stages = Stages(onnx.load(loaded.bundle.file(MODEL), load_external_data=False))
    samples = [*(_tensorrt if on_gpu else _onnxruntime)(loaded, job, stages, seconds)]
    parts: dict[Label, Counter[str]] = defaultdict(Counter)
    for label, operator, ms in samples:
        parts[label][operator] += ms  # type: ignore[assignment]
    inside = [
        Stage(
            name=title,
            kind=label[1],
            ms=parts[label].total(),
            operators=dict(parts[label].most_common(_SHOWN_OPERATORS)),
        )
        for label, title in stages.titled(parts).items()
    ]
    before, after = (
        [
            Stage(name=name, kind="other", ms=times.mean())
            for name, times in take_turns(steps, job.inputs, seconds / 4).items()
        ]
        for steps in job.steps_around(loaded)
    )
    found = (*before, *inside, *after)
    feeds_plugin = (name for name in parts.get(_REFORMATS, ()) if (stages.label(name) or GLUE)[1] == "plugin")
    return Profile(
        stages=found,
        plugins_ms=sum(stage.ms for stage in found if stage.kind == "plugin"),
        outside_dense_share=sum(s.ms for s in found if s.kind != "dense") / (sum(s.ms for s in found) or 1),
        reformats_into_plugins=tuple(name for name in feeds_plugin if "Output Tensor" not in name),
    )


def _onnxruntime(loaded: Any, job: Job, stages: Stages, seconds: float) -> Iterator[Sample]:
    """On a session of its own, since a profiler slows the one that it watches."""
    fp32 = CPU_MODEL if CPU_MODEL in loaded.bundle.manifest.files else MODEL
    model = onnx.load(loaded.bundle.file(fp32 if loaded.precision == "fp32" else INT8_CPU_MODEL))
    for each in model.graph.node:  # The profiler knows nodes only by name.
        each.name = each.name or f"{each.output[0]}/{each.op_type}"
    with tempfile.TemporaryDirectory() as name:
        options, optimized = session_options(), Path(name) / "optimized.onnx"
        options.enable_profiling, options.profile_file_prefix = True, f"{name}/profile"
        options.optimized_model_filepath = str(optimized)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        session = inference_session(model.SerializeToString(), options)

        def run(item: Any) -> None:
            feed = job.feed(item)
            session.run(None, {tensor.name: feed[tensor.name] for tensor in session.get_inputs()})

        take_turns({"model": timed(run)}, job.inputs, seconds)
        events = json.loads(Path(session.end_profiling()).read_text())
        labels = _labels_of(onnx.load(optimized, load_external_data=False).graph, stages)

    starts = sorted(event["ts"] for event in events if event["name"] == "model_run")[len(job.inputs) :]
    nodes = [
        (event["name"].removesuffix("_kernel_time"), event["args"]["op_name"], event["dur"])
        for event in events
        if event["cat"] == "Node" and event["ts"] >= starts[0]
    ]
    # Reading a shape takes no time, so what it seems to take is the profiler's own cost for each node.
    overhead = statistics.median([taken for _, operator, taken in nodes if operator == "Shape"] or [0])
    for node, operator, microseconds in nodes:
        if operator not in ("Loop", "If", "Scan"):  # These span their own nodes' events.
            shown = "Winograd " * ("/winograd" in node) + operator
            yield labels.get(node, GLUE), shown, max(microseconds - overhead, 0) / 1e3 / len(starts)


def _labels_of(graph: onnx.GraphProto, stages: Stages, outer: Label | None = None) -> dict[str, Label]:
    """By node. One that the optimiser added, such as a change of layout, belongs with what made its input."""
    labels: dict[str, Label] = {}
    makers: dict[str, Label] = {}
    for node in graph.node:
        inherited = next((makers[name] for name in node.input if name in makers), GLUE)
        labels[node.name] = label = outer or stages.label(node.name, *node.output) or inherited
        makers |= dict.fromkeys(node.output, label)
        for item in node.attribute:
            if item.type == onnx.AttributeProto.GRAPH:
                labels = _labels_of(item.g, stages, label) | labels
    return labels


def _tensorrt(loaded: Any, job: Job, stages: Stages, seconds: float) -> Iterator[Sample]:
    """Layers run one by one here, and not as a CUDA graph, so their sum is above the engine's time."""
    runner = job.gpu_backend(loaded)
    trt, layers = import_library(runner.engine.library), defaultdict[str, float](float)

    class Profiler(trt.IProfiler):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.IProfiler.__init__(self)

        def report_layer_time(self, name: str, ms: float) -> None:
            layers[name] += ms

    profiler, stage = Profiler(), job.of_bundle(loaded).engine

    def run(item: Any) -> float:
        stage(item, 1)
        with runner.stream.active():
            return wall_clock(partial(runner.engine.profile_again, profiler))

    runs = len(take_turns({"engine": run}, job.inputs, seconds, warm=True)["engine"])
    for name, ms in layers.items():
        yield _REFORMATS if name.startswith("Reformatting") else stages.label(name) or _FUSED, name, ms / runs
