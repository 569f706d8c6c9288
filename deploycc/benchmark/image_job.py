"""The job of a detector: from decoded pixels to full-size binary masks, or to whatever else it finds."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from deploycc.benchmark.job import Calls, Job, Steps, Work, beyond_engine, replay
from deploycc.benchmark.report import Check
from deploycc.benchmark.timing import wall_clock
from deploycc.bundle.manifest import Manifest, Precision
from deploycc.data.detections import Detections
from deploycc.data.images import Frame
from deploycc.data.inputs import Arrays, model_inputs
from deploycc.evaluate.match import TOLERANCES, compare_with_source
from deploycc.models import input_names
from deploycc.runtime.predictor import Predictor
from deploycc.sources.base import Source
from deploycc.sources.torchvision import TorchvisionSource


class _Resized(nn.Module):
    """Stands in for a torchvision model's transform, whose resizing is done already and whose pasting is left out."""

    def __init__(self, images: object) -> None:
        super().__init__()
        self.images = images

    def forward(self, *_: object) -> tuple[object, None]:
        return self.images, None

    def postprocess(self, results: object, *_: object) -> object:
        return results


@torch.no_grad()
def _without_transform(module: Any, stand_in: _Resized, images: list[Tensor]) -> None:
    transform, module.transform = module.transform, stand_in
    try:
        module(images)
    finally:
        module.transform = transform


class ImageJob(Job):
    def __init__(self, manifest: Manifest, inputs: Sequence[Any]) -> None:
        self.manifest, self.inputs, self.max_batch = manifest, inputs, manifest.limits.max_batch
        form = manifest.postprocess.form
        self.title = f"Pixels to {form if form in ('boxes', 'keypoints') else 'masks'}, one image a call"

    def _frame(self, pixels: NDArray[np.uint8]) -> Frame:
        return Frame.of(pixels, self.manifest.preprocess)

    def of_source(self, source: Source) -> Calls:
        module = source.module

        def engine(pixels: NDArray[np.uint8], batch: int) -> Work:
            device = next(module.parameters()).device
            if isinstance(source, TorchvisionSource):
                images = [torch.tensor(pixels, device=device).permute(2, 0, 1).contiguous() / 255] * batch
                if not hasattr(module, "transform"):  # The stock export, which holds it.
                    return partial(module, images)
                return partial(_without_transform, module, _Resized(module.transform(images)[0]), images)
            arrays = model_inputs([self._frame(pixels)] * batch)
            tensors = [torch.from_numpy(arrays[name]).to(device) for name in input_names(module)]
            return partial(torch.no_grad()(module.__call__), *tensors)

        return Calls(source.masks, source.detect, engine)

    def of_bundle(self, loaded: Predictor) -> Calls:
        runner: Any = loaded.runner

        def results(pixels: NDArray[np.uint8]) -> Detections:
            return loaded.predict([pixels])[0]

        def engine(pixels: NDArray[np.uint8], batch: int) -> Work:
            frames = [self._frame(pixels)] * batch
            if loaded.backend != "tensorrt":
                return partial(runner.run, runner.inputs(frames))
            runner.detect(frames)
            return partial(replay, runner)

        return Calls(lambda pixels: results(pixels).masks, results, engine)

    def check(
        self, source: Source, expected: Sequence[Detections], actual: Sequence[Detections], precision: Precision
    ) -> Check:
        settings, tolerance = self.manifest.postprocess, TOLERANCES[precision]
        matched = unmatched = 0
        for pixels, wanted, got in zip(self.inputs, expected, actual, strict=True):
            one = compare_with_source(wanted, got, source.near_misses(pixels, tolerance.score), settings, tolerance)
            matched, unmatched = matched + one.matched, unmatched + one.unmatched
        return Check(
            verdict="mismatch" if not tolerance.allows(matched, unmatched) else "match" if matched else "inconclusive",
            tolerance=precision,
            detail=f"{matched} detections pair up and {unmatched} do not",
        )

    def feed(self, item: Any) -> Arrays:
        return model_inputs([self._frame(item)])

    def gpu_backend(self, loaded: Predictor) -> Any:
        return loaded.runner

    def steps_around(self, loaded: Predictor) -> tuple[Steps, Steps]:
        runner: Any = loaded.runner
        frames = {id(pixels): [self._frame(pixels)] for pixels in self.inputs}
        before: Steps = {}
        if loaded.backend == "tensorrt":
            runners = dict.fromkeys(frames, runner)
            after = {"copies, resizing and pasting": beyond_engine(runner, lambda x: runner.detect(frames[id(x)]))}
        else:
            runners = {key: _having_run(runner, each) for key, each in frames.items()}
            before["resizing"] = lambda pixels: wall_clock(partial(runner.inputs, frames[id(pixels)]))
            after = {"pasting": lambda pixels: wall_clock(partial(runners[id(pixels)].detect, frames[id(pixels)]))}

        def full_size(pixels: Any) -> float:
            (found,) = runners[id(pixels)].detect(frames[id(pixels)])
            return wall_clock(lambda: found.masks)

        return before, after | ({"full-size masks": full_size} if runner.form.has_masks else {})


def _having_run(runner: Any, frames: Sequence[Frame]) -> Any:
    """A copy of a backend on the CPU whose `detect` does only what follows the model."""
    outputs, rest = runner.run(runner.inputs(frames)), copy.copy(runner)
    rest.inputs = rest.run = lambda _: outputs
    return rest
