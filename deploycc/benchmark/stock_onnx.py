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


class _Exported(nn.Module):
    """Stands in for a torchvision detector on one image, so that its source does the same work around it."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session, self.on_cpu = session, nn.Parameter(torch.empty(0))  # Sources ask a parameter for the device.

    def forward(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        (image,) = images
        return [{name: torch.from_numpy(x) for name, x in self.session.run({"image": image.numpy()}).items()}]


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
    images = [torch.tensor(job.inputs[0]).permute(2, 0, 1) / 255]
    outputs = [*torch.no_grad()(source.module.__call__)(images)[0]]
    axes = {"image": [1, 2]} | {name: [0, 2, 3] if name == "masks" else [0] for name in outputs}
    with _traced(source.module, (images,), input_names=["image"], output_names=outputs, dynamic_axes=axes) as path:
        source = copy.copy(source)
        source.module = _Exported(Session(path))
    return replace(job.of_source(source), batches=False)
