"""Make FP16 safe without the user's images.

How large a model's activations get depends far more on its weights than on the picture. So one built-in picture
shows whether FP16 is at risk, and only then is the graph measured layer by layer.
"""

from contextlib import ExitStack
from pathlib import Path

from torch import Tensor, nn

from deploycc import builtin, progress
from deploycc.bundle.manifest import Manifest
from deploycc.calibrator.job import calibrate
from deploycc.calibrator.recipe import Recipe
from deploycc.data.images import Frame, read_frame
from deploycc.data.inputs import model_inputs
from deploycc.models.trace import trace_module
from deploycc.precision.fp16 import FP16_MAX

_SIDE = 256


def _largest_activation(module: nn.Module, manifest: Manifest) -> float:
    largest = 0.0

    def watch(_layer: nn.Module, _inputs: object, output: object) -> None:
        nonlocal largest
        if isinstance(output, Tensor) and output.numel():
            largest = max(largest, float(output.abs().max()))

    height, width = (max(least, _SIDE) for least in manifest.limits.min_canvas)
    canvas = manifest.preprocess.canvas(manifest.preprocess.fixed_size or (height, width))
    pixels = read_frame(min(builtin.IMAGES.iterdir()), manifest).pixels
    with ExitStack() as hooks:
        for layer in module.modules():
            hooks.enter_context(layer.register_forward_hook(watch))
        trace_module(module, model_inputs([Frame(pixels, canvas, canvas)]))
    return largest


def protect_fp16(folder: Path, module: nn.Module, manifest: Manifest) -> None:
    """`folder` is the finished bundle of the deployable `module`."""
    if _largest_activation(module, manifest) > FP16_MAX / Recipe.of(manifest.family).fp16_headroom:
        report = calibrate(folder, builtin.IMAGES, precision="fp16", guard=False)
        if report.kept():
            progress.note(f"{len(report.kept())} layers would overflow FP16, and will stay in FP32.")
