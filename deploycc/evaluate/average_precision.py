"""COCO average precision of boxes, masks and keypoints, computed by pycocotools."""

import copy
import io
import statistics
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from deploycc import progress
from deploycc.bundle.manifest import Postprocess
from deploycc.errors import InputError
from deploycc.evaluate.annotations import Truth

Records = list[dict[str, Any]]
Scores = dict[str, dict[str, float | None]]
_FIELDS = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}
_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl")
_COCO_SIGMAS: tuple[float, ...] = tuple(Params("keypoints").kpt_oks_sigmas.tolist())


def kinds_of(settings: Postprocess) -> tuple[str, ...]:
    return {"boxes": ("bbox",), "keypoints": ("bbox", "keypoints")}.get(settings.form, ("bbox", "segm"))


def check_objects(truths: Sequence[Truth], settings: Postprocess) -> None:
    """Find out now, and not once every image has been run, whether they can be scored."""
    if "segm" in kinds_of(settings):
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
