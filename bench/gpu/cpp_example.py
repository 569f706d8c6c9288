"""The C++ example against `deploycc predict`, on an engine that Python's adapter built, and its host overhead."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

import deploycc
from bench.gpu import cpp_probe
from bench.gpu.rig import Findings, Rig
from deploycc.bundle.store import Bundle
from deploycc.cli.main import cli
from deploycc.cuda import require_gpu
from deploycc.evaluate.match import TOLERANCES, compare
from deploycc.files import StrPath

HOST_OVERHEAD_TARGET_MS = 0.2


def _detections(records: list[dict[str, Any]], file: Path) -> deploycc.Detections:
    own = [record for record in records if record["file_name"] == file.name]
    assert own, f"nothing was found in {file.name}"
    boxes, scores, labels = (np.array([record[key] for record in own]) for key in ("bbox", "score", "category_id"))
    boxes[:, 2:] += boxes[:, :2]
    masks = np.stack([coco_mask.decode(record["segmentation"]) for record in own]).astype(bool)
    return deploycc.Detections.from_masks(boxes, scores, labels, masks)


def run(rig: Rig) -> Findings:
    build = cpp_probe.build_tree(optimized=not rig.toy)
    bundle = rig.bundle(rig.trained())
    deploycc.build_engine(bundle, sm=[require_gpu().sm])

    def example(*arguments: StrPath) -> str:
        status, said = cpp_probe.run_example(build, bundle, *arguments)
        assert status == 0, said
        return said

    files = rig.picture_files()
    python, cpp = rig.folder / "python.json", rig.folder / "cpp.json"
    cli([*map(str, ["predict", bundle, *files, "--backend", "tensorrt", "--json", python])], standalone_mode=False)
    example(*files, "--json", cpp)
    expected, actual = (json.loads(path.read_text()) for path in (python, cpp))
    yield "identical JSON", expected == actual  # TensorRT does not promise the same bits in two processes.
    settings = Bundle.open(bundle).manifest.postprocess
    for file in files:
        comparison = compare(_detections(expected, file), _detections(actual, file), settings, TOLERANCES["fp32"])
        assert comparison.matched and not comparison.unmatched, f"{file.name} differs from `deploycc predict`"

    wide = rig.wide_pictures() / "0.png"
    times = json.loads(example(wide, "--time", "1" if rig.toy else "300").splitlines()[-1])
    met = times["host_overhead_p50_ms"] <= HOST_OVERHEAD_TARGET_MS
    yield "timings", times | {"host_overhead_target_ms": HOST_OVERHEAD_TARGET_MS, "target_met": met}
    assert times["cuda_graphs"], "the engine could not be captured in a CUDA graph"
