"""The real engine: built here, verified against the source model, and put through the field cases."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import deploycc
from bench.gpu.rig import Findings, Rig
from deploycc import builtin
from deploycc.bundle.manifest import EnginePrecision
from deploycc.cuda import require_gpu
from deploycc.evaluate.match import TOLERANCES, compare
from deploycc.runtime.backends.tensorrt import TensorRtBackend


def run(rig: Rig) -> Findings:
    source = rig.trained()
    bundle = rig.bundle(source)
    pictures, files = rig.pictures(), rig.picture_files()
    # The engine without plugins goes first: if only it passes, TensorRT runs here but our plugin does not.
    builds: list[tuple[EnginePrecision, bool]] = [("fp32", False), ("fp16", True), ("fp32", True), ("int8", True)]
    failed = []
    deploycc.calibrate(bundle, builtin.IMAGES, guard=False)
    for precision, plugins in builds[rig.toy :]:
        name = precision + "-no-plugins" * (not plugins)
        try:
            deploycc.build_engine(bundle, precision=precision, sm=[require_gpu().sm], plugins=plugins)
            report = deploycc.verify(bundle, files, backend="tensorrt", precision=precision, plugins=plugins)
        except deploycc.DeployccError as error:
            failed.append(name)
            yield name, str(error)
        else:
            failed += [name] * (not report.matches)
            yield name, report.model_dump(exclude={"images", "tolerance"})
    verdict = f"These engines failed: {', '.join(failed)}"
    assert "fp32" not in failed, verdict

    predictor = deploycc.load(bundle, "tensorrt", "fp32", plugins=True)
    settings, blank = predictor.bundle.manifest.postprocess, np.full_like(pictures[0], 128)
    assert not len(predictor.predict([blank])[0]), "a blank image has detections"  # This call captures the graph.
    alone = [predictor.predict([picture])[0] for picture in pictures]
    replayed = compare(source.detect(pictures[0]), alone[0], settings, TOLERANCES["fp32"])
    assert replayed.matched and not replayed.unmatched, "a graph captured on a blank image is wrong on a busy one"
    yield "captured on a blank image", "equal"

    def assert_as_alone(at: int, found: deploycc.Detections) -> None:
        comparison = compare(alone[at], found, settings, TOLERANCES["fp32"])
        assert comparison.matched and not comparison.unmatched, f"picture {at} differs from its result alone"

    nothing, busy, last = predictor.predict([blank, pictures[0], pictures[-1]])
    assert not len(nothing), "a blank image has detections in a batch"
    assert_as_alone(0, busy)
    assert_as_alone(-1, last)
    with ThreadPoolExecutor(4) as pool:
        for at, (found,) in enumerate(pool.map(predictor.predict, [[picture] for picture in pictures])):
            assert_as_alone(at, found)
    yield "batches and threads", "equal"
    assert isinstance(predictor.runner, TensorRtBackend)
    assert predictor.runner.engine.captured, "the engine could not be captured in a CUDA graph"
    assert not failed, verdict
