"""The accuracy guard for raw outputs."""

from collections.abc import Sequence

from deploycc import progress
from deploycc.bundle.calibration import Calibration
from deploycc.bundle.manifest import Precision
from deploycc.bundle.store import TensorBundle
from deploycc.calibrator.guard import Ap
from deploycc.runtime.backends.onnxruntime import open_session
from deploycc.surgery.padding import trim
from deploycc.tensors.compare import compare
from deploycc.tensors.samples import Arrays, Sample, read_sample


class TensorJudge:
    """Agreement is 100 less the worst output's error against the FP32 model, in percent."""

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
        found = compare((str(number), *pair) for number, pair in enumerate(pairs))
        return Ap(agreement=max(0, 100 - 100 * max(each.error for each in found.values())))
