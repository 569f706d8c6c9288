"""Time the source model beside each backend, from decoded pixels to full-size binary masks on the host."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from deploycc import machine, progress
from deploycc.bundle.calibration import INT8_CPU_MODEL
from deploycc.bundle.manifest import Precision
from deploycc.bundle.store import Bundle
from deploycc.errors import UnavailableError
from deploycc.files import StrPath
from deploycc.record import Record
from deploycc.runtime.images import find_images, read_frame
from deploycc.runtime.predictor import Predictor, load
from deploycc.sources.base import Source

Key = TypeVar("Key")
MAX_IMAGES = 8


class Row(Record):
    backend: str
    precision: Precision
    device: str
    p50_ms: float
    p99_ms: float
    speedup: float  # The median, over pairs of calls on the same image, of eager's time divided by this row's.
    calls: int


class Skipped(Record):
    backend: str
    reason: str


class Report(Record):
    hardware: dict[str, str | int | None]
    versions: dict[str, str | None]
    images: int
    rows: tuple[Row, ...]
    skipped: tuple[Skipped, ...]

    def int8_losses(self) -> list[str]:
        return [
            f"INT8 is no faster than {other.precision} on {row.backend} here, so it only costs accuracy."
            for row in self.rows
            for other in self.rows
            if row.precision == "int8"
            and other is not row
            and other.backend == row.backend
            and other.speedup >= row.speedup
        ]


def interleave(
    contenders: Mapping[Key, Callable[[Any], object]], inputs: Sequence[Any], seconds: float
) -> dict[Key, NDArray[np.float64]]:
    """Milliseconds for each call. After a round to warm up, contenders take turns, so drift hits all alike."""
    times: dict[Key, list[float]] = {key: [] for key in contenders}

    def one_round() -> None:
        for item in inputs:
            for key, run in contenders.items():
                start = time.perf_counter()
                run(item)
                times[key].append(1e3 * (time.perf_counter() - start))

    one_round()
    deadline = time.perf_counter() + seconds
    one_round()
    while time.perf_counter() < deadline:
        one_round()
    return {key: np.array(values[len(inputs) :]) for key, values in times.items()}


def _masks(predictor: Predictor, image: NDArray[np.uint8]) -> NDArray[np.bool_] | None:
    return predictor.predict([image])[0].masks


def bench(
    bundle: Bundle,
    source: Source,
    images: StrPath,
    *,
    backend: str | None = None,
    precision: Precision | None = None,
    seconds: float = 5,
) -> Report:
    """With no `backend`: each engine, ONNX Runtime and the torch backend. The interpreter is not for speed."""
    files = [*find_images(images).values()][:MAX_IMAGES]
    pixels = [read_frame(file, bundle.manifest).pixels for file in files]
    engines = [e for e in bundle.manifest.engines.values() if precision in (None, e.precision) and not e.embeds_plugins]
    choices: list[tuple[str, Precision | None, bool | None]] = []
    for name in [backend] if backend else ["tensorrt", "onnxruntime", "torch"]:
        built = [(name, e.precision, e.plugins > 0) for e in engines if name == "tensorrt"]
        choices += built or [(name, precision, None)]
        if name == "onnxruntime" and precision is None and INT8_CPU_MODEL in bundle.manifest.files:
            choices.append((name, "int8", None))

    contenders: dict[tuple[str, Precision, str], Callable[[Any], object]] = {}
    skipped: dict[str, str] = {}
    for name, chosen, plugins in choices:
        try:
            predictor = load(bundle.folder, name, chosen, plugins=plugins, source=source)
        except UnavailableError as error:
            if backend:
                raise
            skipped[name] = str(error)
        else:
            title = name + " (no plugins)" * (plugins is False)
            contenders[title, predictor.precision, predictor.runner.device] = partial(_masks, predictor)

    # The baseline gets the GPU whenever a row of ours has it.
    on_gpu = torch.cuda.is_available() and any(name.startswith("tensorrt") for name, _, _ in contenders)
    eager: tuple[str, Precision, str] = ("eager", "fp32", torch.cuda.get_device_name() if on_gpu else "CPU")
    source.module.to("cuda" if on_gpu else "cpu")
    with progress.step(f"Timing on {len(pixels)} images"):
        times = interleave({eager: source.masks, **contenders}, pixels, seconds)
    source.module.cpu()
    rows = [
        Row(
            backend=name,
            precision=chosen,
            device=device,
            p50_ms=np.percentile(values, 50),
            p99_ms=np.percentile(values, 99),
            speedup=np.median(times[eager] / values),
            calls=len(values),
        )
        for (name, chosen, device), values in times.items()
    ]
    return Report(
        hardware=machine.hardware(),
        versions=machine.versions(),
        images=len(pixels),
        rows=tuple(rows),
        skipped=tuple(Skipped(backend=name, reason=reason) for name, reason in skipped.items()),
    )
