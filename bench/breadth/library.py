"""What is measured through Python, in a process of its own for each bundle. Times are median milliseconds."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.breadth.pictures import SIZES, crowds, picture
from deploycc.benchmark.image_job import ImageJob
from deploycc.benchmark.memory import resident
from deploycc.benchmark.profile import profile
from deploycc.benchmark.timing import take_turns
from deploycc.bundle.store import Bundle
from deploycc.data.detections import Detections
from deploycc.data.images import find_images, read_frame
from deploycc.evaluate.match import TOLERANCES, compare
from deploycc.runtime.coco import records, results_file
from deploycc.skips import Skips
from deploycc.sources.saved import source_of
from deploycc.tensors.loading import load

BATCHES = (1, 2, 4, 8)
COUNTS = (10, 100, 1000)


class Subject:
    """A bundle on the fastest backend that can run, and its source model on the same device."""

    def __init__(self, bundle: Path, photo: Path, seconds: float, cpu_time: bool) -> None:
        self.predictor, self.source = load(bundle), source_of(Bundle.open(bundle))
        self.photo, self.seconds, self.now = photo, seconds, time.process_time if cpu_time else time.perf_counter
        self.manifest = self.predictor.bundle.manifest
        if self.predictor.backend == "tensorrt":
            self.source.module.cuda()

    def race(self, **contenders: Callable[[], object]) -> dict[str, float]:
        """Every call ends on the host, so the host's clock serves on a GPU too."""

        def measure(work: Callable[[], object], _: None) -> float:
            start = self.now()
            work()
            return 1e3 * (self.now() - start)

        times = take_turns({name: partial(measure, work) for name, work in contenders.items()}, [None], self.seconds)
        return {name: round(float(np.median(values)), 3) for name, values in times.items()}

    def beside_source(self, pixels: NDArray[np.uint8], batch: int = 1) -> dict[str, Any]:
        """`ours` and `source` end in full-size masks, and `json` in COCO records instead."""
        predict, images = self.predictor.predict, [pixels] * batch
        (found,), tolerance = predict([pixels]), TOLERANCES[self.predictor.precision]
        comparison = compare(self.source.detect(pixels), found, self.manifest.postprocess, tolerance)
        return {"detections": len(found), "unmatched": comparison.unmatched} | self.race(
            source=lambda: [*map(self.source.masks, images)],
            ours=lambda: [each.masks for each in predict(images)],
            json=lambda: [[*records(each, "", 0)] for each in predict(images)],
        )

    def after_the_model(self) -> dict[int, dict[str, float]]:
        """The host's steps for the photo's detections, repeated up to each count. Segments cannot be repeated."""
        host: Any = load(self.predictor.bundle.folder, "onnxruntime").runner
        frame = read_frame(picture(self.photo), self.manifest)
        outputs = {name: values[0] for name, values in host.run(host.inputs([frame])).items()}
        if not (real := int(outputs.pop("count")[0])) or "segments" in outputs:
            return {}

        def steps(count: int) -> dict[str, float]:
            rows = {name: values[np.arange(count) % real] for name, values in outputs.items()} | {
                "count": np.array([count])
            }
            placed = host.place(frame, rows)
            found = partial(Detections.from_placed, placed, rows["scores"], rows["labels"], frame.source)
            return self.race(
                pasting=partial(host.place, frame, rows),
                masks=lambda: found().masks,
                json=lambda: [*records(found(), "", 0)],
            )

        return {count: steps(count) for count in COUNTS}

    def stages(self, size: str) -> dict[str, Any] | None:
        found = profile(self.predictor, ImageJob(self.manifest, [picture(self.photo, size)]), self.seconds)
        if found is None:
            return None
        return {
            "outside_dense_share": round(found.outside_dense_share, 3),
            "ms": {stage.name: round(stage.ms, 3) for stage in found.stages},
        }

    def folder(self, folder: Path) -> dict[str, float]:
        """Milliseconds an image as `predict --json` goes through a folder, and the memory in use on the way."""
        files, runner, busy, memory = find_images(folder), self.predictor.runner, [0.0], []
        paths, detect = [*files.values()], runner.detect
        frame = read_frame(paths[0], self.manifest)
        alone = self.race(decode=partial(read_frame, paths[0], self.manifest), model=partial(detect, [frame]))

        def spend(work: Callable[..., Any], *arguments: Any) -> Any:
            start = time.perf_counter()
            result = work(*arguments)
            busy[0] += time.perf_counter() - start
            return result

        runner.detect, start = partial(spend, detect), time.perf_counter()
        with results_file(folder.with_suffix(".json"), files) as add:
            for name, (_, found) in Skips(len(files)).usable(zip(files, self.predictor.stream(paths), strict=True)):
                spend(add, name, found)
                memory.append(spend(resident) / 2**20)
        total, tenth = time.perf_counter() - start, max(len(paths) // 10, 1)
        return (
            alone
            | {
                "images": len(paths),
                "together": round(1e3 * total / len(paths), 3),
                "waiting": round(1e3 * (total - busy[0]) / len(paths), 3),  # For the next image: unhidden decoding.
                "MiB in the first tenth": round(max(memory[:tenth]), 1),
                "MiB in the last": round(max(memory[-tenth:]), 1),
            }
        )


def everything(settings: Mapping[str, Any], folder: Path | None) -> dict[str, Any]:
    subject = Subject(**settings)
    photo, limit = subject.photo, subject.manifest.limits.max_batch
    return {
        "family": subject.manifest.family,
        "backend": str(subject.predictor),
        "sizes": {size: subject.beside_source(picture(photo, size)) for size in SIZES},
        "batches": {batch: subject.beside_source(picture(photo), batch) for batch in BATCHES if batch <= limit},
        "crowds": {name: subject.beside_source(pixels) for name, pixels in crowds(photo).items()},
        "after_the_model": subject.after_the_model(),
        "stages": {size: subject.stages(size) for size in ("640 px", "4K")},
        "folder": folder and subject.folder(folder),
    }


def only_a_crowd(settings: Mapping[str, Any]) -> dict[str, Any]:
    subject = Subject(**settings)
    return subject.beside_source(crowds(subject.photo)["tiled"])
