"""Load a bundle on a backend, and predict."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from deploycc.bundle.manifest import Precision, Size
from deploycc.bundle.store import Bundle
from deploycc.data.detections import Detections
from deploycc.data.images import Frame, ImageLike, read_frame
from deploycc.errors import InputError
from deploycc.runtime.backends import open_fastest
from deploycc.runtime.backends.base import Backend
from deploycc.skips import attempt

if TYPE_CHECKING:
    from deploycc.sources.base import Source
    from deploycc.sources.resolve import Model


class Predictor:
    """A loaded bundle. It may be shared between threads."""

    def __init__(self, bundle: Bundle, name: str, runner: Backend) -> None:
        self.bundle, self.runner = bundle, runner
        self.backend, self.precision = name, runner.precision
        self.classes = bundle.manifest.classes

    def __str__(self) -> str:
        return f"{self.backend} {self.precision} on {self.runner.device}"

    def predict(self, images: Iterable[ImageLike]) -> list[Detections]:
        """One result for each path, PIL image or [H, W, 3] uint8 RGB array. None depends on the others."""
        if isinstance(images, str | os.PathLike | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4):
            raise InputError("predict takes a list of images. For one, call `predict([image])[0]`.")
        results = []
        for result in self.stream(images):
            if isinstance(result, InputError):
                raise result
            results.append(result[1])
        return results

    def stream(self, images: Iterable[ImageLike]) -> Iterator[tuple[Frame, Detections] | InputError]:
        """Each image and its result in order, or why it could not be read. Only a few are held at once."""
        frames = self._frames(images)
        while chunk := list(itertools.islice(frames, self.runner.batch_size)):
            # Padding changes results near the border, so only images with the same canvas share a batch.
            batches: dict[Size, list[Frame]] = defaultdict(list)
            for frame in chunk:
                if isinstance(frame, Frame):
                    batches[frame.canvas].append(frame)
            results = {canvas: iter(self.runner.detect(batch)) for canvas, batch in batches.items()}
            for frame in chunk:
                yield (frame, next(results[frame.canvas])) if isinstance(frame, Frame) else frame

    def _frames(self, images: Iterable[ImageLike]) -> Iterator[Frame | InputError]:
        """Files are decoded by threads while the model runs."""
        read = partial(attempt, partial(read_frame, manifest=self.bundle.manifest))
        if isinstance(images, list | tuple) and all(isinstance(image, str | os.PathLike) for image in images):
            with ThreadPoolExecutor(self.runner.batch_size) as pool:
                ahead = deque(pool.submit(read, image) for image in images[: self.runner.batch_size + 1])
                for image in images[len(ahead) :]:
                    yield ahead.popleft().result()
                    ahead.append(pool.submit(read, image))
                yield from (future.result() for future in ahead)
        else:  # A generator may hand out one buffer again and again, as video readers do.
            reused = not isinstance(images, list | tuple | np.ndarray) and self.runner.batch_size > 1
            yield from (read(image.copy() if reused and isinstance(image, np.ndarray) else image) for image in images)


def load_detector(
    bundle: Bundle,
    backend: str | None = None,
    precision: Precision | None = None,
    *,
    plugins: bool | None = None,
    source: Model | Source | None = None,
) -> Predictor:
    """As `deploycc.load`, for a detector's bundle."""

    def on(name: str) -> Backend:
        if name == "tensorrt":
            from deploycc.runtime.backends.tensorrt import TensorRtBackend

            return TensorRtBackend(bundle, precision, plugins)
        if name == "onnxruntime":
            from deploycc.runtime.backends.onnxruntime import OnnxRuntimeBackend

            return OnnxRuntimeBackend(bundle, precision)
        if name == "interpreter":
            from deploycc.runtime.backends.interpreter import InterpreterBackend

            return InterpreterBackend(bundle, precision)
        from deploycc.runtime.backends.torch import TorchBackend
        from deploycc.sources.saved import source_of

        return TorchBackend(source_of(bundle, source), precision)

    return open_fastest(lambda name: Predictor(bundle, name, on(name)), backend, precision)
