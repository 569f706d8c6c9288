"""Compare a bundle with the source model itself, on the same pixels."""

from pathlib import Path
from typing import Any, Literal, cast

from deploycc import progress
from deploycc.bundle.manifest import Form, Precision
from deploycc.bundle.store import TensorBundle, open_bundle
from deploycc.data.images import find_images, read_frame
from deploycc.errors import InputError
from deploycc.evaluate.match import TOLERANCES, Comparison, Tolerance, compare_with_source
from deploycc.evaluate.stages import first_divergence
from deploycc.files import StrPath
from deploycc.record import Record
from deploycc.runtime.predictor import Predictor, load_detector
from deploycc.skips import Skips
from deploycc.sources.base import Source
from deploycc.sources.resolve import Model
from deploycc.sources.saved import source_of
from deploycc.tensors.runner import load_tensors
from deploycc.tensors.samples import Samples, find_samples
from deploycc.tensors.source import TensorSource, tensor_source
from deploycc.tensors.verify import verify_runner


class ImageReport(Record):
    file_name: str
    expected: int
    matched: int
    unmatched: int
    left_out: int


class Divergence(Record):
    file_name: str
    stage: str
    detail: str


class Report(Record):
    verdict: Literal["match", "mismatch", "inconclusive"]  # The last if there was nothing to compare.
    backend: str
    precision: Precision
    device: str
    form: Form
    tolerance: Tolerance
    matched: int
    unmatched: int
    left_out: int
    max_score_error: float  # Over all pairs, as are the next two.
    max_box_error: float
    min_mask_iou: float
    divergence: Divergence | None  # On the image with the most unmatched detections.
    images: tuple[ImageReport, ...]

    @property
    def matches(self) -> bool:
        return self.verdict == "match"

    def __str__(self) -> str:
        ran = f"{self.backend} {self.precision} on {self.device}"
        if self.verdict == "inconclusive":
            return (
                f"Not verified: the source model finds nothing to compare in these {len(self.images)} images, and "
                f"neither does {ran}. Give --images that show what the model was trained on."
            )
        lines = [
            f"{ran} {'matches' if self.matches else 'DOES NOT MATCH'} the source model on {len(self.images)} images: "
            f"{self.matched} detections pair up, {self.unmatched} do not, "
            f"and {self.left_out} on a threshold are left out."
        ]
        if self.matched:
            shape = {"boxes": None, "keypoints": "share of keypoints that agree"}.get(self.form, "mask IoU")
            lines.append(
                f"Worst pair: score off by {self.max_score_error:.1e}, box by {self.max_box_error:.3f} px"
                + (f", {shape} {self.min_mask_iou:.4f}." if shape else ".")
            )
        if first := self.divergence:
            lines.append(f"First stage that diverges: {first.stage} ({first.detail}, in {first.file_name}).")
        return "\n".join(lines)


def verify(
    bundle: StrPath,
    images: Samples | None = None,
    *,
    backend: str | None = None,
    precision: Precision | None = None,
    plugins: bool | None = None,
    source: Model | Source | TensorSource | None = None,
) -> Any:
    """Run the source model and the bundle on image files or folders, and pair their detections.

    The source is the model saved in the bundle, unless `source` gives it. The result is a `Report`, or for a tensor
    bundle a `TensorReport`. That takes any samples, or with none seeded inputs, and compares the raw outputs.
    """
    opened = open_bundle(bundle)
    if isinstance(opened, TensorBundle):
        samples, original = None if images is None else find_samples(images), tensor_source(opened, source)
        return verify_runner(
            load_tensors(opened, backend, precision, plugins=plugins, source=original), original, samples
        )
    if images is None:
        raise InputError("Verifying a detector needs photos with objects in them. Give --images.")
    files, model = find_images(images), source_of(opened, cast(Model | Source | None, source))
    return verify_predictor(load_detector(opened, backend, precision, plugins=plugins, source=model), model, files)


def verify_predictor(predictor: Predictor, source: Source, files: dict[str, Path]) -> Report:
    manifest, tolerance = predictor.bundle.manifest, TOLERANCES[predictor.precision]
    results: dict[str, Comparison] = {}
    reports, skips = [], Skips(len(files))
    stream = progress.track(predictor.stream([*files.values()]), f"Verifying {predictor}", len(files))
    for name, (frame, actual) in skips.usable(zip(files, stream, strict=True)):
        expected = source.detect(frame.pixels)
        near_misses = source.near_misses(frame.pixels, tolerance.score)
        results[name] = one = compare_with_source(expected, actual, near_misses, manifest.postprocess, tolerance)
        counts = {"matched": one.matched, "unmatched": one.unmatched, "left_out": one.left_out}
        reports.append(ImageReport(file_name=name, expected=len(expected), **counts))

    matched, unmatched = sum(r.matched for r in reports), sum(r.unmatched for r in reports)
    divergence = None
    if not tolerance.allows(matched, unmatched):
        name = max(results, key=lambda name: results[name].unmatched)
        frame = read_frame(files[name], manifest)
        traces = source.trace(frame.pixels), predictor.runner.trace(frame)
        stage, detail = first_divergence(*traces, source.stage_titles, results[name], tolerance)
        divergence = Divergence(file_name=name, stage=stage, detail=detail)
    report = Report(
        verdict="mismatch" if divergence else "match" if matched else "inconclusive",
        backend=predictor.backend,
        precision=predictor.precision,
        device=predictor.runner.device,
        form=manifest.postprocess.form,
        tolerance=tolerance,
        matched=matched,
        unmatched=unmatched,
        left_out=sum(r.left_out for r in reports),
        max_score_error=max((e for one in results.values() for e in one.score_errors), default=0),
        max_box_error=max((e for one in results.values() for e in one.box_errors), default=0),
        min_mask_iou=min((iou for one in results.values() for iou in one.mask_ious), default=1),
        divergence=divergence,
        images=tuple(reports),
    )
    return skips.finish(report)
