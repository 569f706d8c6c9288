"""Measure a precision on held-out images, and find how few layers must leave INT8 to stay within a limit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deploycc.bundle.calibration import Calibration, Target
from deploycc.bundle.manifest import AnyManifest, Manifest, Precision, TensorManifest
from deploycc.bundle.store import Bundle
from deploycc.data.detections import Detections
from deploycc.evaluate.accuracy import Truths, detect_each, has_objects, score_detections
from deploycc.evaluate.annotations import Truth
from deploycc.evaluate.panoptic import PanopticTruth
from deploycc.evaluate.panoptic_quality import Segmentation
from deploycc.record import Record
from deploycc.runtime.backends.onnxruntime import OnnxRuntimeBackend
from deploycc.runtime.coco import records
from deploycc.runtime.predictor import Predictor

CONFIDENT = 0.5
ON_CPU: dict[Target, Precision] = {"tensorrt": "int8-tensorrt", "onnxruntime": "int8"}
METRICS = {"box": "box AP", "mask": "mask AP", "pq": "PQ", "keypoints": "keypoint AP", "agreement": "agreement"}


class Ap(Record):
    """Those of the metrics that the model has. The guard holds the last."""

    box: float | None = None
    mask: float | None = None
    pq: float | None = None
    keypoints: float | None = None
    agreement: float | None = None  # Of raw outputs.

    @property
    def held(self) -> float:
        return [value for _, value in self if value is not None][-1]


def metrics_of(manifest: AnyManifest) -> tuple[str, ...]:
    if isinstance(manifest, TensorManifest):
        return ("agreement",)
    by_form = {"segments": ("pq",), "boxes": ("box",), "keypoints": ("box", "keypoints")}
    return by_form.get(manifest.postprocess.form, ("box", "mask"))


@dataclass(frozen=True)
class _OwnSegments(PanopticTruth):
    found: Detections

    def read(self) -> Segmentation:
        return Segmentation(self.found.segments, self.found.labels)


def agreement_truths(paths: Sequence[Path], found: Sequence[Detections]) -> Truths:
    """The FP32 model's confident detections, as if they were annotations. It scores 100 on them."""
    pairs = [*zip(paths, found, strict=True)]
    if found[0].panoptic:
        return [_OwnSegments(path, each.image_size, path, (), tuple(each.labels), (), each) for path, each in pairs]
    truths = []
    for path, each in pairs:
        confident = (record for record in records(each, "", 0) if record["score"] >= CONFIDENT)
        objects: list[dict[str, Any]] = [
            record | {"iscrowd": 0, "area": record["bbox"][2] * record["bbox"][3]} for record in confident
        ]
        for one in objects:
            one["num_keypoints"] = len(one.get("keypoints", ())) // 3
        truths.append(Truth(path, each.image_size, objects))
    return truths


def detect_with(
    bundle: Bundle,
    precision: Precision,
    calibration: Calibration,
    paths: list[Path],
    title: str = "Detecting",
    sizes: Sequence[tuple[int, int]] | None = None,
) -> Iterator[Detections]:
    """On the CPU, under a calibration that the bundle need not have."""
    predictor = Predictor(bundle, "onnxruntime", OnnxRuntimeBackend(bundle, precision, calibration))
    return detect_each(predictor, paths, title, sizes)


def figures(truths: Truths, found: Iterable[Detections], manifest: Manifest) -> Ap:
    scores = score_detections(truths, found, manifest)
    places = {"box": ("bbox", "AP"), "mask": ("segm", "AP"), "pq": ("panoptic", "PQ"), "keypoints": ("keypoints", "AP")}
    return Ap(**{name: scores[places[name][0]][places[name][1]] for name in metrics_of(manifest)})


class Judge:
    def __init__(self, bundle: Bundle, paths: Sequence[Path], truths: Truths | None) -> None:
        self._bundle, self._paths = bundle, [*paths]
        self._sizes = [truth.size for truth in truths] if truths else None
        found: Iterable[Detections] = self._detect("fp32", Calibration(), "")
        if not truths:
            found = [*found]
            truths = agreement_truths(paths, found)
        self._truths = truths
        self.reference = figures(truths, found, bundle.manifest) if has_objects(truths) else None

    def _detect(self, precision: Precision, calibration: Calibration, note: str) -> Iterator[Detections]:
        title = f"Measuring {precision}{note} on held-out images"
        return detect_with(self._bundle, precision, calibration, self._paths, title, self._sizes)

    def measure(self, precision: Precision, calibration: Calibration, note: str = "") -> Ap | None:
        """None if the held-out images have nothing to find."""
        return self.reference and figures(
            self._truths, self._detect(precision, calibration, note), self._bundle.manifest
        )


def fewest(passes: Callable[[int], bool], most: int) -> int | None:
    """The least count in 0..most that passes, by growing it and then bisecting; None if `most` does not.

    AP does not rise strictly with the count. What is returned always passed, and one fewer always failed.
    """
    failed, count = -1, 0
    while not passes(count):
        if count == most:
            return None
        failed, count = count, min(most, max(2, 4 * count))
    while count - failed > 1:
        middle = (failed + count) // 2
        failed, count = (failed, middle) if passes(middle) else (middle, count)
    return count
