"""The job of a bundle with raw tensors: from arrays on the host to arrays on the host."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from deploycc.benchmark.job import Calls, Job, Steps, Work, beyond_engine, replay
from deploycc.benchmark.report import Check
from deploycc.bundle.manifest import Precision, TensorManifest
from deploycc.data.inputs import Arrays
from deploycc.tensors.compare import TOLERANCES, compare, verdict
from deploycc.tensors.module import ModuleSource
from deploycc.tensors.runner import Runner
from deploycc.tensors.samples import usual_sample
from deploycc.tensors.source import TensorSource


class TensorJob(Job):
    title = "Tensors to tensors, one sample a call"

    def __init__(self, manifest: TensorManifest, samples: Sequence[Arrays]) -> None:
        self.manifest, self.made_up = manifest, not samples
        self.inputs = samples or [usual_sample(manifest.inputs, manifest.photos)]
        self.varying = {
            name: [at for at, axis in enumerate(spec.axes) if axis.varies] for name, spec in manifest.inputs.items()
        }
        # A batch is copies of a sample, joined along each first axis that may vary.
        self._batched = [name for name, axes in self.varying.items() if 0 in axes]
        fitting = (manifest.inputs[name].axes[0].most // len(self.inputs[0][name]) for name in self._batched)
        self.max_batch = min(fitting, default=1)

    def _batch(self, sample: Arrays, batch: int) -> Arrays:
        return sample | {name: np.concatenate([sample[name]] * batch) for name in self._batched}

    def of_source(self, source: TensorSource) -> Calls:
        if not isinstance(source, ModuleSource):
            return Calls(source, source, lambda sample, batch: partial(source, self._batch(sample, batch)))
        module, run = source.module, torch.no_grad()(source.flat.named)
        device = next((tensor.device for tensor in (*module.parameters(), *module.buffers())), None)

        def engine(sample: Arrays, batch: int) -> Any:
            arrays = sample if batch == 1 else self._batch(sample, batch)
            return partial(run, *(torch.tensor(values, device=device) for values in arrays.values()))

        def whole(sample: Arrays) -> Arrays:
            return {name: tensor.detach().cpu().numpy() for name, tensor in engine(sample, 1)().items()}

        return Calls(whole, lambda sample: {name: x.copy() for name, x in whole(sample).items()}, engine)

    def of_bundle(self, loaded: Runner) -> Calls:
        def engine(sample: Arrays, batch: int) -> Work:
            run = partial(loaded.execute, self._batch(sample, batch))
            if loaded.backend != "tensorrt":
                return run
            run()
            return partial(replay, self.gpu_backend(loaded))

        return Calls(loaded.run, loaded.run, engine)

    def check(self, source: Any, expected: Sequence[Arrays], actual: Sequence[Arrays], precision: Precision) -> Check:
        tolerance = TOLERANCES[precision]
        runs = ((f"sample {at}", *pair) for at, pair in enumerate(zip(expected, actual, strict=True), 1))
        outputs = compare(runs, self.manifest.padded if tolerance.unpaired else None)
        wrong = [name for name, each in outputs.items() if not each.within(tolerance)]
        worst = max(wrong or outputs, key=lambda name: outputs[name].error)
        error = outputs[worst].fault or f"the error is {outputs[worst].error:.1e}"
        return Check(
            verdict=verdict(outputs, tolerance),
            tolerance=precision,
            detail=f"in the worst output, {worst}, {error}",
        )

    def feed(self, item: Arrays) -> Arrays:
        return item

    def gpu_backend(self, loaded: Runner) -> Any:
        return loaded.execute

    def steps_around(self, loaded: Runner) -> tuple[Steps, Steps]:
        on_gpu = loaded.backend == "tensorrt"
        return {}, {"copies": beyond_engine(self.gpu_backend(loaded), loaded.run)} if on_gpu else {}
