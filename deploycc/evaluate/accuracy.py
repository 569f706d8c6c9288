"""COCO average precision, computed by pycocotools, and panoptic quality."""

import copy
import io
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, cast

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from deploycc import progress
from deploycc.bundle.manifest import Manifest, Postprocess, Precision
from deploycc.bundle.store import Bundle
from deploycc.data.detections import Detections
from deploycc.data.images import find_images
from deploycc.errors import InputError, SkippedImagesError
from deploycc.evaluate.annotations import Truth, read_annotations
from deploycc.evaluate.panoptic import PanopticTruth, read_panoptic
from deploycc.evaluate.panoptic_quality import PanopticQuality, Segmentation
from deploycc.files import StrPath
from deploycc.record import Record
from deploycc.runtime.coco import records
from deploycc.runtime.predictor import Predictor, load

Records = list[dict[str, Any]]
Truths = Sequence[Truth] | Sequence[PanopticTruth]
Scores = dict[str, dict[str, float | None]]
_FIELDS = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}
_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl")
_COCO_SIGMAS: tuple[float, ...] = tuple(Params("keypoints").kpt_oks_sigmas.tolist())
_HOPELESS = 20  # If so many images fail before one succeeds, the rest are not tried.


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
    """The bundle's COCO AP, or for a panoptic model its PQ, on the images that `annotations` lists.

    If some cannot be used, the figures for the rest come as the `report` of an error, so that none is taken for whole.
    """
    manifest = Bundle.open(bundle).manifest
    truths = read_truths(annotations, find_images(images), manifest)
    if not has_objects(truths):
        raise InputError(
            f"{annotations} has no objects other than crowds, so there is nothing to measure. "
            "Give annotations with some whose `iscrowd` is 0."
        )
    if manifest.postprocess.things is None:
        _check_objects(cast(Sequence[Truth], truths), manifest.postprocess)
    predictor = load(bundle, backend, precision, source=source)
    problems: list[InputError] = []

    def usable() -> Iterator[tuple[Any, Detections]]:
        results = _results(predictor, [t.path for t in truths], f"Evaluating {predictor}", [t.size for t in truths])
        for seen, (truth, found) in enumerate(zip(truths, results, strict=True), 1):
            if isinstance(found, Detections):
                yield truth, found
                continue
            problems.append(found)
            if len(problems) == seen == min(len(truths), _HOPELESS):
                raise InputError("\n".join(map(str, problems)))

    scores = _score_pairs(usable(), predictor.bundle.manifest.postprocess)
    count = len(truths) - len(problems)
    report = Accuracy(backend=predictor.backend, precision=predictor.precision, images=count, **scores)
    if problems:
        raise SkippedImagesError(problems, len(truths), report)
    return report


def read_truths(path: StrPath, files: dict[str, Path], manifest: Manifest, *, partial: bool = False) -> Truths:
    if manifest.postprocess.form == "segments":
        return read_panoptic(path, files, manifest.classes, partial=partial)
    return read_annotations(path, files, manifest.classes, manifest.first_label, partial=partial)


def _kinds(settings: Postprocess) -> tuple[str, ...]:
    return {"boxes": ("bbox",), "keypoints": ("bbox", "keypoints")}.get(settings.form, ("bbox", "segm"))


def _check_objects(truths: Sequence[Truth], settings: Postprocess) -> None:
    """Find out now, and not once every image has been run, whether they can be scored."""
    if "segm" in _kinds(settings):
        _have_masks(truths)
    sigmas = _sigmas(truths, settings.keypoints) if settings.keypoints else ()
    if sigmas not in ((), _COCO_SIGMAS, truths[0].sigmas):
        progress.note(f"Each keypoint's OKS sigma is {sigmas[0]:.3f}, COCO's mean. A category's `sigmas` sets them.")


def _have_masks(truths: Sequence[Truth]) -> bool:
    bare = [truth.path for truth in truths for item in truth.objects if not item.get("segmentation")]
    if 0 < len(bare) < sum(len(truth.objects) for truth in truths):
        raise InputError(f"An object in {bare[0]} has no segmentation, though others do. Add or remove it.")
    return not bare


def _sigmas(truths: Sequence[Truth], expected: int | None) -> tuple[float, ...]:
    """How far off each keypoint may be. There are none if no keypoint is annotated."""
    posed = [(truth.path, len(item["keypoints"])) for truth in truths for item in truth.objects if "keypoints" in item]
    if not posed:
        return ()
    count = expected or posed[0][1] // 3
    for path, numbers in posed:
        if numbers != 3 * count:
            raise InputError(
                f"An object in {path} has {numbers} numbers in `keypoints`, and the model's {count} keypoints need "
                f"{3 * count}. Give the annotations that fit the model."
            )
    usual = _COCO_SIGMAS if count == len(_COCO_SIGMAS) else (statistics.fmean(_COCO_SIGMAS),) * count
    if len(sigmas := truths[0].sigmas or usual) != count:
        raise InputError(f"The annotations have {len(sigmas)} `sigmas` for {count} keypoints. Give one for each.")
    return sigmas


def score_detections(truths: Truths, found: Iterable[Detections], manifest: Manifest) -> Scores:
    return _score_pairs(zip(truths, found, strict=True), manifest.postprocess)


def _score_pairs(pairs: Iterable[tuple[Any, Detections]], settings: Postprocess) -> Scores:
    """Only AP needs every image's results at once, and it holds them as compact records."""
    if settings.things is None:
        compact = [(truth, [*records(each, "", 0)]) for truth, each in pairs]
        return score([truth for truth, _ in compact], [each for _, each in compact], _kinds(settings))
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
    for at, (_, found) in enumerate(progress.track(predictor.stream(paths), title, len(paths))):
        if sizes and isinstance(found, Detections) and found.image_size != sizes[at]:
            real, annotated = ("{1} x {0}".format(*size) for size in (found.image_size, sizes[at]))
            found = InputError(
                f"{paths[at]} is {real} when upright, but is annotated as {annotated}. Correct one of them."
            )
        yield found


def score(truths: Sequence[Truth], found: Sequence[Records], kinds: Sequence[str] = ("bbox", "segm")) -> Scores:
    """Each of these kinds of AP that the annotations allow."""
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
    for kind in kinds:
        field, sigmas = _FIELDS[kind], _sigmas(truths, None) if kind == "keypoints" else ()
        if not objects or (kind == "segm" and not _have_masks(truths)) or (kind == "keypoints" and not sigmas):
            continue
        unposed = {"keypoints": [0] * 3 * len(sigmas), "num_keypoints": 0}  # As COCO has them. They are ignored.
        with redirect_stdout(io.StringIO()):  # pycocotools narrates.
            truth = dataset([unposed | item for item in objects])
            results = [{key: item[key] for key in ("image_id", "category_id", "score", field)} for item in detections]
            evaluator = COCOeval(truth, truth.loadRes(results) if results else dataset([]), kind)
            evaluator.params.kpt_oks_sigmas = np.array(sigmas)
            evaluator.evaluate()
            evaluator.accumulate()
            evaluator.summarize()
        names = [name for name in _METRICS if (kind, name) != ("keypoints", "APs")]
        scores[kind] = {
            name: None if v < 0 else 100 * float(v) for name, v in zip(names, evaluator.stats, strict=False)
        }
    return scores
