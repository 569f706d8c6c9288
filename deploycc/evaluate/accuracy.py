"""COCO average precision, computed by pycocotools, and panoptic quality."""

import copy
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, cast

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from deploycc import progress
from deploycc.bundle.manifest import Manifest, Precision
from deploycc.bundle.store import Bundle
from deploycc.errors import InputError
from deploycc.evaluate.annotations import Truth, read_annotations
from deploycc.evaluate.panoptic import PanopticTruth, read_panoptic
from deploycc.evaluate.panoptic_quality import PanopticQuality, Segmentation
from deploycc.files import StrPath
from deploycc.record import Record
from deploycc.runtime.coco import records
from deploycc.runtime.detections import Detections
from deploycc.runtime.images import find_images
from deploycc.runtime.predictor import Predictor, load

Records = list[dict[str, Any]]
Truths = Sequence[Truth] | Sequence[PanopticTruth]
Scores = dict[str, dict[str, float | None]]
_FIELDS = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}
_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl")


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
        for kind in (*_FIELDS, "panoptic"):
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
    """The bundle's COCO AP, or for a panoptic model its PQ, on the images that `annotations` lists."""
    truths = read_truths(annotations, find_images(images), Bundle.open(bundle).manifest)
    if not has_objects(truths):
        raise InputError(f"{annotations} has no objects, so there is nothing to measure. Give annotations with some.")
    predictor = load(bundle, backend, precision, source=source)
    found = detect_each(predictor, [t.path for t in truths], f"Evaluating {predictor}", [t.size for t in truths])
    scores = score_detections(truths, found, predictor.bundle.manifest)
    return Accuracy(backend=predictor.backend, precision=predictor.precision, images=len(truths), **scores)


def read_truths(path: StrPath, files: dict[str, Path], manifest: Manifest, *, partial: bool = False) -> Truths:
    if manifest.postprocess.form == "segments":
        return read_panoptic(path, files, manifest.classes, partial=partial)
    return read_annotations(path, files, manifest.classes, manifest.first_label, partial=partial)


def score_detections(truths: Truths, found: Iterable[Detections], manifest: Manifest) -> Scores:
    """Only AP needs every image's results at once, and it holds them as compact records."""
    if manifest.postprocess.things is None:
        scores = score(cast(Sequence[Truth], truths), [[*records(each, "", 0)] for each in found])
        return {kind: each for kind, each in scores.items() if kind == "bbox" or manifest.postprocess.form != "boxes"}
    quality = PanopticQuality(range(1, manifest.postprocess.things + 1))
    for truth, each in zip(cast(Sequence[PanopticTruth], truths), found, strict=True):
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
    for at, (_, found) in enumerate(progress.track(predictor.stream(paths), title, len(paths))):
        if isinstance(found, InputError):
            raise found
        if sizes and found.image_size != sizes[at]:
            real, annotated = ("{1} x {0}".format(*size) for size in (found.image_size, sizes[at]))
            raise InputError(
                f"{paths[at]} is {real} when upright, but is annotated as {annotated}. Correct one of them."
            )
        yield found


def score(truths: Sequence[Truth], found: Sequence[Records]) -> Scores:
    """Each kind of AP that the annotations and the detections both allow."""
    # Everything is numbered afresh, from 1: pycocotools takes an id of 0 for "not matched".
    images = [{"id": at, "height": t.size[0], "width": t.size[1]} for at, t in enumerate(truths, 1)]
    objects, detections = (
        [item | {"image_id": at} for at, items in enumerate(side, 1) for item in items]
        for side in ([truth.objects for truth in truths], found)
    )
    categories = [{"id": label} for label in sorted({item["category_id"] for item in objects})]

    def dataset(items: Records) -> COCO:
        coco = COCO()
        numbered = [item | {"id": at} for at, item in enumerate(items, 1)]
        coco.dataset = {"info": {}, "images": images, "categories": categories, "annotations": copy.deepcopy(numbered)}
        coco.createIndex()
        return coco

    scores: Scores = {}
    for kind, field in _FIELDS.items():
        given = [item for item in detections if field in item]
        if not any(item.get(field) for item in objects) or (not given and (detections or kind == "keypoints")):
            continue
        if bare := next((item for item in objects if not item.get(field)), None):
            raise InputError(
                f"An object in {truths[bare['image_id'] - 1].path} has no {field}, though others do. Add or remove it."
            )
        with redirect_stdout(io.StringIO()):  # pycocotools narrates.
            truth = dataset(objects)
            results = [{key: item[key] for key in ("image_id", "category_id", "score", field)} for item in given]
            evaluator = COCOeval(truth, truth.loadRes(results) if results else dataset([]), kind)
            evaluator.evaluate()
            evaluator.accumulate()
            evaluator.summarize()
        names = [name for name in _METRICS if (kind, name) != ("keypoints", "APs")]
        scores[kind] = {
            name: None if v < 0 else 100 * float(v) for name, v in zip(names, evaluator.stats, strict=False)
        }
    return scores
