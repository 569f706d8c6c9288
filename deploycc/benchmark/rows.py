"""Open the rows of a benchmark: the baselines, and each backend and precision of the bundle."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, get_args

import torch

from deploycc.benchmark import baselines, stock_onnx
from deploycc.benchmark.job import Calls, Job
from deploycc.benchmark.memory import GpuMeter, HostMeter, Meter
from deploycc.benchmark.timing import Clock, EventClock, wall_clock
from deploycc.bundle.manifest import EnginePrecision, Precision
from deploycc.bundle.store import AnyBundle
from deploycc.cuda import Stream, find_gpu, require_gpu
from deploycc.errors import UnavailableError
from deploycc.sources.base import Source
from deploycc.tensors.loading import load


@dataclass
class Contender:
    calls: Calls
    tolerance: Precision
    meter: Meter
    device: str = "CPU"
    clock: Clock = wall_clock
    loaded: Any = None  # The bundle on its backend, or None for a baseline.

    @property
    def on_gpu(self) -> bool:
        return self.clock is not wall_clock


class Entry(NamedTuple):
    """A row that is wanted, and may not be able to run."""

    backend: str
    precision: str | None
    open: Callable[[], Contender]


def our_entries(
    bundle: AnyBundle, source: Any, job: Job, backend: str | None, precision: Precision | None
) -> list[Entry]:
    """With no `backend`: each engine, ONNX Runtime and a detector's torch backend. The interpreter is not for speed."""

    def opened(name: str, chosen: Precision | None, plugins: bool | None) -> Contender:
        loaded = load(bundle.folder, name, chosen, plugins=plugins, source=source)
        if job.made_up and loaded.precision.startswith("int8"):
            raise UnavailableError("INT8 can be checked only on inputs like those of its calibration. Give --samples.")
        calls = job.of_bundle(loaded)
        if name != "tensorrt":
            return Contender(calls, loaded.precision, HostMeter(), loaded=loaded)
        gpu = job.gpu_backend(loaded)
        return Contender(calls, loaded.precision, GpuMeter(gpu.stream), gpu.device, EventClock(gpu.stream), loaded)

    def choices(name: str) -> Iterator[tuple[str, Precision | None, bool | None]]:
        if name == "tensorrt" and find_gpu():
            every = get_args(EnginePrecision)[::-1]
            bare: list[Precision | None] = [
                e.precision for key, e in bundle.manifest.engines.items() if "no-plugins" in key
            ]
            has_ops = bool(bare) or any(engine.plugins for engine in bundle.manifest.engines.values())
            yield from ((name, each, has_ops or None) for each in ([precision] if precision else every))
            for each in ([precision] if precision else bare or [None]) if has_ops else []:
                yield f"{name} (no plugins)", each, False
        elif name == "onnxruntime" and not precision:
            yield from ((name, "fp32", None), (name, "int8", None))
        else:
            yield name, precision, None

    return [
        Entry(title, chosen, partial(opened, name, chosen, plugins))
        for name in ([backend] if backend else ["tensorrt", "onnxruntime", *["torch"] * isinstance(source, Source)])
        for title, chosen, plugins in choices(name)
    ]


def baseline_entry(name: str, source: Any, job: Job, on_gpu: bool) -> Entry:
    def stock() -> Contender:
        return Contender(stock_onnx.exported(source, job), "fp32", HostMeter())

    def in_pytorch() -> Contender:
        row = Contender(job.of_source(baselines.tuned(source, tuning, on_gpu)), tuning.tolerance(on_gpu), HostMeter())
        if not on_gpu:
            return row
        stream = Stream(gpu := require_gpu())
        clock = EventClock(stream, torch.cuda.current_stream().cuda_stream)
        return replace(row, meter=GpuMeter(stream), device=gpu.name, clock=clock)

    if name == "onnx":
        return Entry(stock_onnx.TITLE, "fp32", stock)
    tuning = baselines.TUNINGS[name]
    return Entry(tuning.title, tuning.precision(on_gpu or tuning.graphs), in_pytorch)
