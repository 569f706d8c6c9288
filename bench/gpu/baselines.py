"""Mask R-CNN R50's FP16 engine beside PyTorch at its best. Compiling the baselines takes most of the time."""

import deploycc
from bench.gpu.engine_timings import engine_row, timed
from bench.gpu.rig import Findings, Rig
from deploycc.cuda import require_gpu


def run(rig: Rig) -> Findings:
    source = rig.full_size()
    bundle = rig.bundle(source)
    deploycc.build_engine(bundle, sm=[require_gpu().sm])
    report = timed(rig, bundle, source, () if rig.toy else ("half", "compile-half", "cuda-graphs"), precision="fp16")
    yield "report", report.model_dump()
    yield "fp16_over_fastest_pytorch", engine_row(report, "fp16").speedup_over_best
