"""SOLO, PolarMask and MaX-DeepLab: each built-in model's engines against its source model, and the mask NMS timed."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import deploycc
from bench.cases import mask_nms_case
from bench.gpu.rig import Findings, Rig, plan_for
from bench.gpu.timings import race
from deploycc import builtin
from deploycc.bundle.manifest import EnginePrecision
from deploycc.cuda import require_gpu
from deploycc.evaluate.bench import bench
from deploycc.ops.mask_nms import MaskNms, MaskSelection
from deploycc.sources.saved import source_of
from deploycc.worker import Worker

MASK_NMS_TARGET = 5  # Times PyTorch's speed.


def matrix_nms(scores: Tensor, soft: Tensor) -> tuple[Tensor, Tensor]:
    """SOLO's steps in plain PyTorch, for one image's scores [N, classes] with one candidate a mask."""
    scores, labels = scores.max(1)
    inside = soft > 0.5
    areas = inside.sum((1, 2)).float()
    scores, order = (scores * (soft * inside).sum((1, 2)) / areas).sort(descending=True)
    flat, areas, labels = inside[order].flatten(1).float(), areas[order], labels[order]
    shared = flat @ flat.T
    iou = (shared / (areas[:, None] + areas - shared) * (labels[:, None] == labels)).triu(1)
    scores = scores * torch.exp(-2 * (iou**2 - iou.amax(0)[:, None] ** 2)).amin(0)
    best, kept = scores.topk(min(100, len(scores)))
    return best, soft[order[kept]]


def _time_mask_nms(rig: Rig, classes: int) -> dict[str, float]:
    """500 masks of 200 x 336. With one class, no pair can be skipped for its label."""
    grids, size = ((2,), (8, 8)) if rig.toy else ((20, 10), (200, 336))
    op = MaskNms(selection=MaskSelection(pre_nms_top_k=sum(grid * grid for grid in grids)), side_multiple=8)
    scores, soft = mask_nms_case(0, "given", grids=grids, size=size, classes=classes, share=1, batch=1).inputs
    inputs = [torch.where(scores == scores.amax(2, keepdim=True), 0.2 + 0.8 * scores, 0), soft]
    scores, soft = inputs = [tensor.to(rig.device) for tensor in inputs]
    ours = partial(rig.launch, plan_for(op, inputs), inputs)
    count, _, found, *_ = ours()
    torch.testing.assert_close(found[0, :count], matrix_nms(scores[0], soft[0])[0][:count], rtol=0, atol=1e-4)
    times = race(rig, ours, pytorch=partial(matrix_nms, scores[0], soft[0]))
    return times | {"speedup": times["pytorch_ms"] / times["ours_ms"], "target": MASK_NMS_TARGET}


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
        timed = bench(opened, source_of(opened), pictures, backend="tensorrt", seconds=0.5)
        yield f"{bundle.name}/timings", [row.model_dump() for row in timed.rows]


def run(rig: Rig) -> Findings:
    """In toy size the families are left to tests/families, which has their bundles already."""
    for classes in (10, 1):
        yield f"mask_nms, {classes} classes", _time_mask_nms(rig, classes)
    names, failed = [name for name in builtin.MODELS if name != "maskrcnn-tiny" and not rig.toy], []
    with ThreadPoolExecutor() as pool:
        for bundle in [*pool.map(partial(_prepared, rig.folder), names)]:
            try:
                yield from check_bundle(rig, bundle, builtin.IMAGES, ("fp32", "fp16", "int8"))
            except (AssertionError, deploycc.DeployccError) as error:
                failed.append(str(error))
    assert not failed, "\n".join(failed)
