"""A detector's input tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploycc.data.images import Frame
from deploycc.ops.resize_pad import resize_pad

Arrays = dict[str, NDArray[Any]]


def model_inputs(frames: Sequence[Frame], canvases: Sequence[NDArray[np.float32]] = ()) -> Arrays:
    """Every input that a model may take. `canvases` are the frames resized and padded, if that is done already."""
    canvases = canvases or [resize_pad(*frame) for frame in frames]
    return {
        "images": canvases[0][None] if len(frames) == 1 else np.stack(canvases),
        "image_sizes": np.array([frame.size for frame in frames], np.int32),
        "source_sizes": np.array([frame.source for frame in frames], np.int32),
    }
