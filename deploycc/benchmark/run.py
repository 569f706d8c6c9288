"""Check each row, time the rows in turn, and then measure their throughput, stages and memory."""

import gc
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from deploycc import builtin, machine, progress
from deploycc.benchmark import BASELINES
from deploycc.benchmark.image_job import ImageJob
from deploycc.benchmark.job import Job
from deploycc.benchmark.profile import profile
from deploycc.benchmark.report import Check, Latency, Report, Row, Skipped
from deploycc.benchmark.rows import Contender, Entry, baseline_entry, our_entries
from deploycc.benchmark.tensor_job import TensorJob
from deploycc.benchmark.timing import Times, speedup, take_turns, timed
from deploycc.bundle.manifest import Precision
from deploycc.bundle.store import AnyBundle, TensorBundle
from deploycc.data.images import find_images, read_frame
from deploycc.errors import DeployccError, InputError, UnavailableError, first_line
from deploycc.files import StrPath
from deploycc.skips import Skips
from deploycc.tensors.samples import find_samples, read_sample

Name = tuple[str, str]  # Backend and precision.
Measure = Callable[[Any], float]
_MAX_INPUTS = 8
_NO_FP16 = Skipped(
    backend="channels-last",
    precision="fp16",
    reason="It is a GPU's baseline. Few CPUs have FP16 arithmetic, so BF16 is the half precision here.",
)
_NO_SECOND_COMPILE = Skipped(
    backend="torch.compile",
    precision="fp32",
    reason="By default only the half precision is compiled, to save minutes. Name it with --baseline compile.",
)


class _Field:
    """The rows that opened and matched the source model, and why the others did not."""

    def __init__(self, job: Job, source: Any) -> None:
        self.job, self._source = job, source
        self.rows: dict[Name, Contender] = {}
        self.checks: dict[Name, Check] = {}
        self.skipped: list[Skipped] = []
        with progress.step("Running the source model"):
            self._expected = [*map(job.of_source(source).results, job.inputs)]

    def admit(self, entry: Entry, excusable: type[Exception]) -> None:
        skip = partial(Skipped, backend=entry.backend, precision=entry.precision)
        try:
            with progress.step(f"Checking {entry.backend} {entry.precision or ''}".strip()):
                row, actual, expected = entry.open(), [], []
                for item, usual in zip(self.job.inputs, self._expected, strict=True):
                    actual.append(row.calls.results(item))
                    expected.append(row.calls.expected(item, usual))
        except excusable as error:
            said = str(error) if isinstance(error, DeployccError) else f"It fails: {first_line(error)}"
            self.skipped.append(skip(reason=said))
            return
        check = self.job.check(self._source, expected, actual, row.tolerance)
        if check.verdict == "mismatch":
            reason = f"It does not match the source model at the {check.tolerance} tolerance: {check.detail}."
            self.skipped.append(
                skip(reason=reason + " Run `deploycc verify`." * bool(row.loaded), failed=bool(row.loaded))
            )
        else:
            name = entry.backend, entry.precision or row.tolerance
            self.rows[name], self.checks[name] = row, check

    def race(
        self, measures: Mapping[tuple[Name, Any], Measure], inputs: Sequence[Any], seconds: float
    ) -> dict[tuple[Name, Any], Times]:
        """The GPU's rows take turns apart from the CPU's, whose long calls would let its clocks fall."""
        times: dict[tuple[Name, Any], Times] = {}
        for on_gpu in (True, False):
            group = {key: measure for key, measure in measures.items() if self.rows[key[0]].on_gpu == on_gpu}
            times |= take_turns(group, inputs, seconds)
        return times


def _engine_ms(row: Contender, batch: int, item: Any) -> float:
    return row.clock(row.calls.engine(item, batch))


def _throughput(field: _Field, batches: Sequence[int], seconds: float) -> dict[Name, dict[str, Any]]:
    """On copies of the first input. A batch that a row cannot run, as for lack of memory, is left out with a reason."""
    first, measures = field.job.inputs[0], {}
    for name, row in field.rows.items():
        with row.meter.count_freed():  # What batches leave in a row's arenas is no part of its peak for one input.
            for batch in (batch for batch in sorted(set(batches)) if batch == 1 or row.calls.batches):
                try:
                    for _ in range(1 + row.on_gpu):  # PyTorch records a CUDA graph on the second call.
                        _engine_ms(row, batch, first)
                except Exception as error:
                    reason = f"It fails: {first_line(error)}"
                    field.skipped.append(
                        Skipped(backend=f"A batch of {batch} on {name[0]}", precision=name[1], reason=reason)
                    )
                    break
                measures[name, batch] = partial(_engine_ms, row, batch)
    times = field.race(measures, [first], seconds)
    return {
        name: {"throughput": {batch: 1e3 * batch / np.median(times[of, batch]) for of, batch in measures if of == name}}
        for name in field.rows
    }


def _details(field: _Field, batches: Sequence[int], seconds: float) -> dict[Name, dict[str, Any]]:
    """Each row's throughput, profile and memory. Measuring the last frees the rows."""
    inputs, rows = field.job.inputs, field.rows

    def run_all(name: Name) -> None:
        for item in inputs:
            rows[name].calls.whole(item)

    with progress.step("Measuring memory and throughput"):
        for name in rows:
            rows[name].meter.watch(partial(run_all, name))
        details = _throughput(field, batches, seconds / 2)
    with progress.step("Profiling"):
        for name in rows:
            if rows[name].loaded:
                details[name]["profile"] = profile(rows[name].loaded, field.job, min(seconds, 1))
    gc.collect()
    for name in [*rows]:
        meter = rows[name].meter
        with meter.count_freed():
            del rows[name]
            gc.collect()
        details[name]["peak_memory_mib"] = meter.mib
    return details


def job_for(bundle: AnyBundle, given: StrPath | None) -> tuple[Job, Skips]:
    """On the first few images or samples that can be read. Without any, on built-in pictures or seeded tensors."""

    def first(files: Mapping[str, Any], read: Callable[[Any, Any], Any]) -> tuple[list[Any], Skips]:
        readable = (skips := Skips(len(files))).readable(files, lambda file: read(file, bundle.manifest))
        return [item for _, item in itertools.islice(readable, _MAX_INPUTS)], skips

    if isinstance(bundle, TensorBundle):
        samples, skips = first(find_samples(given) if given else {}, read_sample)
        return TensorJob(bundle.manifest, samples), skips
    frames, skips = first(find_images(given or builtin.IMAGES), read_frame)
    return ImageJob(bundle.manifest, [frame.pixels for frame in frames]), skips


def bench(
    bundle: AnyBundle,
    source: Any,
    images: StrPath | None = None,
    *,
    backend: str | None = None,
    precision: Precision | None = None,
    baselines: Sequence[str] | None = None,
    batches: Sequence[int] = (),
    seconds: float = 5,
    quick: bool = False,
) -> Report:
    """Time the bundle's rows beside eager PyTorch and the other `baselines`. `source` is left unchanged.

    `batches` are by default 1, 2, 4 and 8, within the bundle's limit. `quick` times only the whole job.
    """
    job, skips = job_for(bundle, images)
    limit = job.max_batch
    wanted = BASELINES if baselines is None else baselines
    if unknown := set(wanted) - set(BASELINES):
        raise InputError(f"There is no baseline {min(unknown)!r}. Choose from {', '.join(BASELINES)}.")
    if not all(1 <= batch <= limit for batch in batches):
        raise InputError(f"The bundle takes batches of 1 to {limit}. For more, export it again with a higher limit.")
    field = _Field(job, source)

    for entry in our_entries(bundle, source, job, backend, precision):
        field.admit(entry, UnavailableError)
    if not field.rows and not any(skipped.failed for skipped in field.skipped):
        raise UnavailableError("\n".join(dict.fromkeys(skipped.reason for skipped in field.skipped)))
    ours = [*field.rows]
    # The baselines get the GPU whenever a row of ours has it.
    on_gpu = any(row.on_gpu for row in field.rows.values()) and torch.cuda.is_available()
    plain = "eager" if hasattr(source, "module") else "onnx"  # The source model as it comes.
    for name in (plain, *(name for name in BASELINES if name != plain and name in wanted)):
        entry = baseline_entry(name, source, job, on_gpu)
        if name == "compile" and baselines is None and any(title == entry.backend for title, _ in field.rows):
            field.skipped.append(_NO_SECOND_COMPILE)
            continue
        field.admit(entry, Exception)
        if len(field.rows) == len(ours):
            raise DeployccError(f"There is nothing to compare with: {field.skipped[-1]}")
    field.skipped += [_NO_FP16] * ("half" in wanted and plain == "eager" and not on_gpu)
    devices = {name: field.rows[name].device for name in sorted(field.rows, key=ours.__contains__)}

    with progress.step(f"Timing on {len(job.inputs)} inputs"):
        measures = {(name, "whole"): timed(row.calls.whole, row.clock) for name, row in field.rows.items()}
        measures |= {(name, "engine"): partial(_engine_ms, row, 1) for name, row in field.rows.items() if not quick}
        times = field.race(measures, job.inputs, seconds)
        del measures
    details = {} if quick else _details(field, batches or [b for b in (1, 2, 4, 8) if b <= limit], seconds)

    speedups = {name: speedup(times[next(iter(devices)), "whole"], times[name, "whole"]) for name in devices}
    best = max((name for name in devices if name not in ours), key=speedups.__getitem__)
    rows = (
        Row.of(
            times[name, "whole"],
            backend=name[0],
            precision=name[1],
            device=device,
            baseline=name not in ours,
            check=field.checks[name],
            speedup=speedups[name],
            speedup_over_best=speedup(times[best, "whole"], times[name, "whole"]),
            engine=None if quick else Latency.of(times[name, "engine"]),
            **details.get(name, {}),
        )
        for name, device in devices.items()
    )
    report = Report(
        model=bundle.manifest.origin.model,
        job=job.title,
        hardware=machine.hardware() | {"torch_threads": torch.get_num_threads()},
        versions=machine.versions(),
        images=len(job.inputs),
        best_baseline=" ".join(best),
        rows=tuple(rows),
        skipped=tuple(field.skipped),
    )
    return skips.finish(report)
