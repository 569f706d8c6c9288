"""Mask R-CNN R50's FP16 and INT8 engines beside eager PyTorch, from pixels on the host to masks on the host."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import deploycc
from bench.gpu import inspector
from bench.gpu.rig import Findings, Rig
from deploycc.benchmark.report import Report, Row
from deploycc.benchmark.run import bench
from deploycc.bundle.manifest import EnginePrecision
from deploycc.bundle.store import Bundle
from deploycc.cuda import require_gpu
from deploycc.sources.base import Source


def timed(rig: Rig, bundle: Path, source: Source, baselines: Sequence[str], **options: Any) -> Report:
    options = {"backend": "tensorrt", "batches": (1,), "seconds": 2 * rig.seconds, "quick": True, **options}
    return bench(Bundle.open(bundle), source, rig.wide_pictures(), baselines=baselines, **options)


def engine_row(report: Report, precision: str) -> Row:
    row = report.row("tensorrt", precision)
    assert row, "\n".join(map(str, report.skipped))
    return row


def run(rig: Rig) -> Findings:
    source = rig.full_size()
    bundle = rig.bundle(source)
    deploycc.calibrate(bundle, rig.wide_pictures(), guard=False)
    precisions: tuple[EnginePrecision, ...] = ("fp16", "int8")
    for precision in precisions:  # FP16 is timed at once, so that its figures stand even if INT8 cannot run.
        deploycc.build_engine(bundle, precision=precision, sm=[require_gpu().sm])
        if rig.toy and precision == "fp16":
            continue
        report = timed(rig, bundle, source, (), quick=rig.toy)
        yield precision, report.model_dump()
        fp16 = engine_row(report, "fp16")
        yield "fp16_over_eager", fp16.speedup
    yield "int8_over_fp16", fp16.p50_ms / engine_row(report, "int8").p50_ms
    for precision in precisions:
        levels = inspector.pyramid_levels(inspector.layers_of(bundle, precision))
        yield f"{precision}_pyramid_levels", levels
        yield f"{precision}_reformatted_levels", sum(level["reformatted"] for level in levels)
