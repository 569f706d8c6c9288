"""SOLO, PolarMask and MaX-DeepLab: each built-in model's engines against its source model, and timed."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import deploycc
from bench.gpu.rig import Findings, Rig
from deploycc import builtin
from deploycc.benchmark.run import bench
from deploycc.bundle.manifest import EnginePrecision
from deploycc.cuda import require_gpu
from deploycc.sources.saved import source_of
from deploycc.worker import Worker


def prepare(name: str, bundle: Path) -> None:
    deploycc.export(name, bundle, max_batch=2)
    deploycc.calibrate(bundle, builtin.IMAGES, guard=False)


def _prepared(folder: Path, name: str) -> Path:
    with Worker("PyTorch", {"OMP_NUM_THREADS": "2"}) as worker:
        worker.call(f"{__name__}:prepare", name, folder / name)
    return folder / name


def check_bundle(rig: Rig, bundle: Path, pictures: Path, precisions: tuple[EnginePrecision, ...]) -> Findings:
    for precision in precisions:
        deploycc.build_engine(bundle, precision=precision, sm=[require_gpu().sm])
        report = deploycc.verify(bundle, pictures, backend="tensorrt", precision=precision)
        yield f"{bundle.name}/{precision}", report.model_dump(exclude={"images", "tolerance"})
        assert report.matches, f"{bundle.name}: {report}"
    if not rig.toy:
        opened = deploycc.load(bundle, "onnxruntime").bundle
        timed = bench(opened, source_of(opened), pictures, backend="tensorrt", baselines=(), seconds=0.5, quick=True)
        yield f"{bundle.name}/timings", [row.model_dump() for row in timed.rows]


def run(rig: Rig) -> Findings:
    names, failed = [name for name in builtin.MODELS if name != "maskrcnn-tiny"], []
    with ThreadPoolExecutor() as pool:
        for bundle in [*pool.map(partial(_prepared, rig.folder), names)]:
            try:
                yield from check_bundle(rig, bundle, builtin.IMAGES, ("fp32", "fp16", "int8"))
            except (AssertionError, deploycc.DeployccError) as error:
                failed.append(str(error))
    assert not failed, "\n".join(failed)
