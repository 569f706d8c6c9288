"""Compare a tensor bundle's outputs with its source model's."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Literal

from deploycc import progress
from deploycc.bundle.manifest import Precision
from deploycc.data.inputs import Arrays
from deploycc.errors import InputError
from deploycc.record import Record
from deploycc.skips import Skips
from deploycc.tensors.compare import TOLERANCES, Difference, Tolerance, compare, verdict
from deploycc.tensors.runner import Runner
from deploycc.tensors.samples import Sample, read_sample, seeded_samples
from deploycc.tensors.source import TensorSource


class TensorReport(Record):
    verdict: Literal["match", "mismatch", "inconclusive"]
    backend: str
    precision: Precision
    device: str
    tolerance: Tolerance
    samples: tuple[str, ...]
    seeded: bool  # Whether the inputs were made up, for want of samples.
    outputs: dict[str, Difference]

    @property
    def matches(self) -> bool:
        return self.verdict == "match"

    def __str__(self) -> str:
        ran = f"{self.backend} {self.precision} on {self.device}"
        on = f"{len(self.samples)} samples"
        if self.seeded:
            on = f"seeded inputs, not real samples, at {', '.join(self.samples).replace(' shapes, the', ',')}"
        if self.verdict == "inconclusive":
            return f"Not verified: the source model and {ran} give nothing but zeros on {on}. Give other --samples."
        lines = [f"{ran} {'matches' if self.matches else 'DOES NOT MATCH'} the source model on {on}."]
        for name, each in self.outputs.items():
            worst = each.fault or f"{each.sample_error:.1e} ({self.tolerance.sample_error:g} allowed)"
            lines.append(
                f"  {name}{' DIFFERS' * (not each.within(self.tolerance))}: error {each.error:.1e} "
                f"({self.tolerance.error:g} allowed), largest difference {each.max_abs_error:.2g}; "
                f"worst on {each.worst_sample}: {worst}"
                + f"; {each.unpaired:.1%} of rows unpaired ({self.tolerance.unpaired:.0%} allowed)"
                * (each.unpaired > 0)
            )
        return "\n".join(lines)


def verify_runner(
    runner: Runner, source: TensorSource, given: Mapping[str, Sample] | None, examples: Arrays | None = None
) -> TensorReport:
    """With no samples given, on seeded inputs, which take the values of any `examples`."""
    if given is None and runner.precision.startswith("int8"):
        raise InputError("INT8 holds only for inputs like those that it was calibrated on. Give --samples.")
    manifest, tolerance = runner.bundle.manifest, TOLERANCES[runner.precision]
    samples = given or seeded_samples(manifest.inputs, manifest.photos, examples)
    skips, names = Skips(len(samples)), []

    def runs() -> Iterator[tuple[str, Arrays, Arrays]]:
        readable = skips.readable(samples, partial(read_sample, manifest=manifest))
        for name, inputs in progress.track(readable, f"Verifying {runner}", len(samples)):
            names.append(name)
            expected, actual = source(inputs), runner.run(inputs)
            if expected.keys() != actual.keys():
                raise InputError(
                    f"The source model returns {', '.join(expected)}, and the bundle {', '.join(actual)}. "
                    "Name the model that the bundle was exported from."
                )
            yield name, expected, actual

    outputs = compare(runs(), manifest.padded if tolerance.unpaired else None)
    report = TensorReport(
        verdict=verdict(outputs, tolerance),
        backend=runner.backend,
        precision=runner.precision,
        device=runner.device,
        tolerance=tolerance,
        samples=tuple(names),
        seeded=given is None,
        outputs=outputs,
    )
    return skips.finish(report)
