"""Find the canvases on which the exported graph equals its module.

Tracing follows one branch of any Python code that depends on the image's size. Some backbones, such as those
with windowed attention, take another branch on small images, and the graph would be silently wrong there.
"""

import numpy as np
import onnx
from torch import nn

from deploycc.bundle.manifest import Preprocess, Size
from deploycc.errors import InputError
from deploycc.evaluate.stages import dense_stages_agree
from deploycc.models.trace import trace_module
from deploycc.runtime.backends.onnxruntime import StagedSession

_SIDES = (384, 256, 192, 128, 96, 64, 32, 1)


def least_canvas(model: onnx.ModelProto, module: nn.Module, preprocess: Preprocess) -> Size:
    """Try smaller and smaller canvases, and stop before the first on which the two differ."""
    usual = preprocess.typical_canvas()
    if preprocess.one_canvas:  # Tracing saw the only size that there is.
        return usual
    session = StagedSession(model, dense_only=True)
    random = np.random.default_rng(0)

    def agree(canvas: Size) -> bool:
        images = random.uniform(0, 255, (1, 3, *canvas)).astype(np.float32)
        inputs = {"images": images} | dict.fromkeys(("image_sizes", "source_sizes"), np.array([canvas], np.int32))
        try:
            expected = trace_module(module, inputs, dense_only=True)
            return dense_stages_agree(expected, session.trace(inputs))
        except Exception:  # Either side may refuse a size outright.
            return False

    least, sides = None, {preprocess.canvas((min(side, *usual),) * 2)[0] for side in _SIDES}
    for step, side in enumerate(sorted(sides, reverse=True)):
        canvas = (side, side + preprocess.pad_multiple)
        if not agree(canvas[::-1] if step % 2 else canvas):
            break
        least = (side, side)
    if least is None:
        raise InputError(
            "The exported graph differs from the model at another image size, so its backbone depends on the size "
            "in a way that tracing cannot follow. Remove that branch, or give the model a fixed_size."
        )
    return least
