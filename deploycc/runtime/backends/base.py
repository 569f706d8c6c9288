"""What a backend does, and the steps that those on the CPU share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from deploycc.bundle.manifest import Postprocess, Precision
from deploycc.data.detections import Detections
from deploycc.data.images import Frame
from deploycc.data.inputs import Arrays, model_inputs
from deploycc.forms import form_of
from deploycc.forms.base import Placed


class Backend(ABC):
    precision: Precision
    device = "CPU"
    batch_size = 1  # Batches gain nothing on a CPU.

    def __init__(self, settings: Postprocess) -> None:
        self.form = form_of(settings)

    @abstractmethod
    def detect(self, frames: Sequence[Frame]) -> list[Detections]:
        """At most `batch_size` frames, all with the same canvas."""

    @abstractmethod
    def trace(self, frame: Frame) -> Arrays:
        """The model's outputs for a batch of one, and as many of its marked stages as the backend can see."""

    def _detections(self, frame: Frame, outputs: Arrays, placed: Placed) -> Detections:
        panoptic = self.form.name == "segments"
        return Detections.from_placed(placed, outputs["scores"], outputs["labels"], frame.source, panoptic=panoptic)


class HostBackend(Backend):
    """A backend whose tensors are NumPy arrays."""

    @abstractmethod
    def run(self, inputs: Arrays, *, stages: bool = False) -> Arrays: ...

    def inputs(self, frames: Sequence[Frame]) -> Arrays:
        return model_inputs(frames)

    def place(self, frame: Frame, outputs: Arrays) -> Placed:
        """`outputs` are one image's."""
        boxes = outputs["boxes"][: outputs["count"][0]]
        return self.form.place(boxes, outputs[self.form.output or "boxes"], frame.size, frame.source)

    def detect(self, frames: Sequence[Frame]) -> list[Detections]:
        batch, results = self.run(self.inputs(frames)), []
        for at, frame in enumerate(frames):
            outputs = {name: values[at] for name, values in batch.items()}
            results.append(self._detections(frame, outputs, self.place(frame, outputs)))
        return results

    def trace(self, frame: Frame) -> Arrays:
        return self.run(self.inputs([frame]), stages=True)
