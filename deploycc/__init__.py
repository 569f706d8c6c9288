"""Compile trained segmentation models to TensorRT engines.

The public names load on first use, so that `import deploycc` and `deploycc --help` stay instant and
running a bundle never imports PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from deploycc.errors import DeployccError, InputError, SkippedImagesError

if TYPE_CHECKING:
    from deploycc.calibrator.job import calibrate
    from deploycc.data.detections import Detections
    from deploycc.engine.build import build_engine
    from deploycc.evaluate.accuracy import evaluate_coco
    from deploycc.evaluate.verify import verify
    from deploycc.exporter.bundle import export
    from deploycc.runtime.predictor import Predictor
    from deploycc.tensors.loading import load
    from deploycc.tensors.runner import Runner

__version__ = "0.1.0"
__all__ = [
    "DeployccError",
    "Detections",
    "InputError",
    "Predictor",
    "Runner",
    "SkippedImagesError",
    "build_engine",
    "calibrate",
    "evaluate_coco",
    "export",
    "load",
    "verify",
]

_HOMES = {
    "Detections": "data.detections",
    "Predictor": "runtime.predictor",
    "Runner": "tensors.runner",
    "build_engine": "engine.build",
    "calibrate": "calibrator.job",
    "evaluate_coco": "evaluate.accuracy",
    "export": "exporter.bundle",
    "load": "tensors.loading",
    "verify": "evaluate.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'deploycc' has no attribute {name!r}")
    return getattr(import_module(f"deploycc.{_HOMES[name]}"), name)
