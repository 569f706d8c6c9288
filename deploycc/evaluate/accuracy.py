"""Run a bundle on annotated images, and score it: by COCO AP, or by panoptic quality."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from deploycc import progress
from deploycc.bundle.manifest import Manifest, Postprocess, Precision
from deploycc.bundle.store import Bundle
from deploycc.data.detections import Detections
from deploycc.data.images import find_images
from deploycc.errors import InputError
from deploycc.evaluate.annotations import Truth, read_annotations
from deploycc.evaluate.average_precision import Scores, check_objects, kinds_of, score
from deploycc.evaluate.panoptic import PanopticTruth, read_panoptic
from deploycc.evaluate.panoptic_quality import PanopticQuality, Segmentation
from deploycc.files import StrPath
from deploycc.record import Record
from deploycc.runtime.coco import records
from deploycc.runtime.predictor import Predictor, load_detector
from deploycc.skips import Skips

Truths = Sequence[Truth] | Sequence[PanopticTruth]
_PATIENCE = 20  # If so many images fail before one succeeds, the rest are not tried.


class Accuracy(Record):
    """On a scale of 0 to 100. A metric is None if the annotations have no object that it counts."""

    backend: str
    precision: Precision
    images: int
    bbox: dict[str, float | None] | None = None
    segm: dict[str, float | None] | None = None
    keypoints: dict[str, float | None] | None = None
    panoptic: dict[str, float | None] | None = None

    def __str__(self) -> str:
        lines = [f"{self.backend} {self.precision}, on {self.images} images:"]
        for kind in ("bbox", "segm", "keypoints", "panoptic"):
            if scores := getattr(self, kind):
                shown = (f"{name} {value:5.1f}" for name, value in scores.items() if value is not None)
                lines.append(f"{kind:9}  {'  '.join(shown)}")
        return "\n".join(lines)


def evaluate_coco(
    bundle: StrPath,
    images: StrPath | Iterable[StrPath],
    annotations: StrPath,
    *,
    backend: str | None = None,
    precision: Precision | None = None,
    source: Any = None,
) -> Accuracy:
    """The bundle's COCO AP, or for a panoptic model its PQ, on the images that `annotations` lists.

    If some cannot be used, the figures for the rest come as the `report` of an error, so that none is taken for whole.
    """
    opened = Bundle.open(bundle)
    manifest = opened.manifest
    truths = read_truths(annotations, find_images(images), manifest)
    if not has_objects(truths):
        raise InputError(
            f"{annotations} has no objects other than crowds, so there is nothing to measure. "
            "Give annotations with some whose `iscrowd` is 0."
        )
    if manifest.postprocess.things is None:
        check_objects(cast(Sequence[Truth], truths), manifest.postprocess)
    predictor, skips = load_detector(opened, backend, precision, source=source), Skips(len(truths), patience=_PATIENCE)
    results = _results(predictor, [t.path for t in truths], f"Evaluating {predictor}", [t.size for t in truths])
    scores = _score_pairs(skips.usable(zip(truths, results, strict=True)), manifest.postprocess)
    count = len(truths) - len(skips.problems)
    return skips.finish(Accuracy(backend=predictor.backend, precision=predictor.precision, images=count, **scores))


def read_truths(path: StrPath, files: dict[str, Path], manifest: Manifest, *, partial: bool = False) -> Truths:
    if manifest.postprocess.form == "segments":
        return read_panoptic(path, files, manifest.classes, partial=partial)
    return read_annotations(path, files, manifest.classes, manifest.first_label, partial=partial)


def score_detections(truths: Truths, found: Iterable[Detections], manifest: Manifest) -> Scores:
    return _score_pairs(zip(truths, found, strict=True), manifest.postprocess)


def _score_pairs(pairs: Iterable[tuple[Any, Detections]], settings: Postprocess) -> Scores:
    """Only AP needs every image's results at once, and it holds them as compact records."""
    if settings.things is None:
        compact = [(truth, [*records(each, "", 0)]) for truth, each in pairs]
        return score([truth for truth, _ in compact], [each for _, each in compact], kinds_of(settings))
    quality = PanopticQuality(range(1, settings.things + 1))
    for truth, each in pairs:
        quality.add(truth.read(), Segmentation(each.segments, each.labels))
    return {"panoptic": {**quality.figures()}}


def has_objects(truths: Truths) -> bool:
    return any(
        not all(item["iscrowd"] for item in truth.objects) if isinstance(truth, Truth) else len(truth.labels)
        for truth in truths
    )


def detect_each(
    predictor: Predictor, paths: list[Path], title: str, sizes: Sequence[tuple[int, int]] | None = None
) -> Iterator[Detections]:
    """`sizes` are those that the annotations give."""
    for found in _results(predictor, paths, title, sizes):
        if isinstance(found, InputError):
            raise found
        yield found


def _results(
    predictor: Predictor, paths: list[Path], title: str, sizes: Sequence[tuple[int, int]] | None
) -> Iterator[Detections | InputError]:
    for at, result in enumerate(progress.track(predictor.stream(paths), title, len(paths))):
        found = result if isinstance(result, InputError) else result[1]
        if sizes and isinstance(found, Detections) and found.image_size != sizes[at]:
            real, annotated = ("{1} x {0}".format(*size) for size in (found.image_size, sizes[at]))
            found = InputError(
                f"{paths[at]} is {real} when upright, but is annotated as {annotated}. Correct one of them."
            )
        yield found
