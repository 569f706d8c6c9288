"""The accuracy guard for raw outputs."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from deploycc import progress
from deploycc.bundle.calibration import Calibration
from deploycc.bundle.manifest import Precision
from deploycc.bundle.store import TensorBundle
from deploycc.calibrator.guard import Ap
from deploycc.data.inputs import Arrays
from deploycc.runtime.backends.onnxruntime import open_session
from deploycc.surgery.padding import trim
from deploycc.tensors.compare import compare
from deploycc.tensors.samples import Sample, read_sample

_RUNS, _SPLITS, _RANKING_SAMPLES = 8, 4, 2


class TensorJudge:
    """Agreement is 100 less the worst output's error against the FP32 model, in percent.

    Rows after an NMS that only one side has count half, as `verify` allows twice as many of them.
    """

    def __init__(self, bundle: TensorBundle, samples: Sequence[Sample]) -> None:
        self._bundle, self._samples = bundle, samples
        self._expected = self._outputs("fp32", None, "")
        self.reference = Ap(agreement=100)

    def _outputs(self, precision: Precision, calibration: Calibration | None, note: str) -> list[Arrays]:
        session, manifest = open_session(self._bundle, precision, calibration), self._bundle.manifest
        samples = progress.track(self._samples, f"Measuring {precision}{note} on held-out samples", len(self._samples))
        return [trim(session.run(read_sample(sample, manifest)), manifest.padded) for sample in samples]

    def measure(self, precision: Precision, calibration: Calibration, note: str = "") -> Ap:
        pairs = zip(self._expected, self._outputs(precision, calibration, note), strict=True)
        found = compare(((str(number), *pair) for number, pair in enumerate(pairs)), self._bundle.manifest.padded)
        return Ap(agreement=max(0, 100 - 100 * max(max(each.error, each.unpaired / 2) for each in found.values())))

    def effects(
        self, noise: Mapping[str, float], calibration: Calibration, samples: Sequence[Sample]
    ) -> dict[str, float]:
        """From the noise that each layer adds in INT8, in graph order, to the error that it causes in the outputs.

        What follows a layer may amplify its noise tenfold, or damp it. A run for each layer would take long, so runs of
        layers are measured together, the worst are split again, and a run's error is shared out by noise.
        """
        judge = TensorJudge(self._bundle, samples[:_RANKING_SAMPLES])

        def measured(names: Sequence[str], parts: int) -> dict[tuple[str, ...], float]:
            found = {}
            for part in np.array_split(np.array(names, object), min(parts, len(names))):
                trial = calibration.model_copy(update={"int8_layers": {"tensorrt": tuple(part)}})
                found[tuple(part)] = 100 - judge.measure("int8-tensorrt", trial, f" in {len(part)} layers").held
            return found

        errors = measured([*noise], _RUNS)
        for _ in range(_SPLITS):
            if worst := max((run for run in errors if len(run) > 1), key=errors.__getitem__, default=None):
                del errors[worst]
                errors |= measured(worst, 2)
        return {
            name: error * noise[name] / (math.hypot(*(noise[each] for each in run)) or 1)
            for run, error in errors.items()
            for name in run
        }
