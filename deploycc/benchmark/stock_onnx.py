"""The baseline of those who export the source model as it is, and run that in ONNX Runtime on the CPU."""

import copy
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from deploycc.benchmark.job import Calls, Job
from deploycc.benchmark.tensor_job import TensorJob
from deploycc.errors import UnavailableError
from deploycc.runtime.backends.onnxruntime import Session
from deploycc.sources.torchvision import TorchvisionSource
from deploycc.tensors.source import OnnxSource

TITLE = "stock ONNX export"


class _WithSize(nn.Module):
    """A torchvision detector that also gives the size to which it resized its one image."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        sides: list[Tensor] = []
        with self.model.transform.register_forward_hook(lambda _, __, out: sides.extend(out[0].image_sizes[0])):
            (found,) = self.model([image])
        return *found.values(), torch.stack(sides)


class _Exported(nn.Module):
    """Stands in for a torchvision detector on one image, so that its source does the same work around it."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session, self.on_cpu = session, nn.Parameter(torch.empty(0))  # Sources ask a parameter for the device.

    def forward(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        (image,) = images
        found = self.session.run({"image": image.numpy()})
        self.size = tuple(found.pop("size").tolist())
        return [{name: torch.from_numpy(values) for name, values in found.items()}]


@contextmanager
def _traced(module: nn.Module, example: tuple[Any, ...], **options: Any) -> Iterator[Path]:
    """By TorchScript's tracer, since PyTorch's newer exporter fails on torchvision's detectors."""
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder) / "stock.onnx"
        torch.onnx.export(copy.deepcopy(module), example, path, dynamo=False, opset_version=17, **options)
        yield path


def exported(source: Any, job: Job) -> Calls:
    if isinstance(source, OnnxSource):
        return job.of_source(source)
    if isinstance(job, TensorJob):
        example = tuple(map(torch.tensor, job.inputs[0].values()))
        names: dict[str, Any] = {"input_names": [*job.inputs[0]], "output_names": [*job.manifest.outputs]}
        with _traced(source.flat, example, dynamic_axes=job.varying, **names) as path:
            return job.of_source(OnnxSource(path))
    if not isinstance(source, TorchvisionSource):
        raise UnavailableError("deploycc rebuilt this model from its weights, so its framework's exporter is not here.")
    return _detector(source, job)


def _detector(source: TorchvisionSource, job: Job) -> Calls:
    image, stock = torch.tensor(job.inputs[0]).permute(2, 0, 1) / 255, copy.copy(source)
    outputs = [*torch.no_grad()(source.module.__call__)([image])[0]]
    axes = {"image": [1, 2]} | {name: [0, 2, 3] if name == "masks" else [0] for name in outputs}
    names: dict[str, Any] = {"input_names": ["image"], "output_names": [*outputs, "size"]}
    with _traced(_WithSize(source.module).eval(), (image,), dynamic_axes=axes, **names) as path:
        stock.module = _Exported(Session(path))

    def expected(pixels: Any, usual: Any) -> Any:
        """Traced, torchvision finds its scale in FP32, which makes some images a pixel larger or smaller."""
        if stock.module.size == source.preprocess().resized(pixels.shape[:2]):
            return usual
        alike = copy.deepcopy(source)
        alike.module.transform.fixed_size = stock.module.size[::-1]
        return alike.detect(pixels)

    return replace(job.of_source(stock), batches=False, expected=expected)
