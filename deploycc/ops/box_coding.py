"""Turn regression deltas into boxes: shared by proposals and detections."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from deploycc.ops.body import Body, Value
from deploycc.record import Record

if TYPE_CHECKING:
    from torch import Tensor


class BoxCoding(Record):
    """Deltas are divided by `weights`. Then the centre moves by (dx, dy) sizes and the size grows by exp."""

    weights: tuple[float, float, float, float] = (1.0, 1.0, 1.0, 1.0)
    max_growth: float = math.log(1000 / 16)  # The cap on dw and dh.
    min_growth: float | None = None  # MMDetection caps them from below too.
    min_side: float = 1e-3  # After clipping, a box with a shorter side is dropped.

    def decode(self, boxes: Tensor, deltas: Tensor, image_size: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes [..., 4] clipped to one image's (height, width), and whether each is large enough."""
        import torch

        deltas = deltas.float() / boxes.new_tensor(self.weights)
        size = boxes[..., 2:] - boxes[..., :2]
        centre = deltas[..., :2] * size + (boxes[..., :2] + 0.5 * size)
        half = 0.5 * (deltas[..., 2:].clamp(self.min_growth, self.max_growth).exp() * size)
        limit = image_size.flip(0).float()
        low, high = ((corner.clamp(min=0)).minimum(limit) for corner in (centre - half, centre + half))
        return torch.cat([low, high], -1), (high - low >= self.min_side).all(-1)

    def decode_body(self, g: Body, boxes: Value, deltas: Value, image_sizes: Value) -> tuple[Value, Value]:
        """Boxes [B, 4, 1 or S, n] and deltas [B, 4, S, n] -> boxes [B, S, n, 4] and usable [B, S, n].

        Coordinates come before the long axis so that ONNX Runtime's element-wise loops are long.
        """
        deltas = deltas / [[[weight]] for weight in self.weights]
        size = boxes.slice(1, 2, 4) - boxes.slice(1, 0, 2)
        centre = deltas.slice(1, 0, 2) * size + (boxes.slice(1, 0, 2) + size * 0.5)
        half = g.Exp(g.Clip(deltas.slice(1, 2, 4), self.min_growth, self.max_growth)) * size * 0.5
        limit = g.Gather(image_sizes.to("float32"), [1, 0], axis=1).unsqueeze(2, 3)
        low, high = (g.Min(g.Max(corner, 0.0), limit) for corner in (centre - half, centre + half))
        large = high - low >= self.min_side
        usable = g.Squeeze(large.slice(1, 0, 1) & large.slice(1, 1, 2), [1])
        return g.Transpose(g.Concat(low, high, axis=1), perm=[0, 2, 3, 1]), usable

    def constants(self) -> dict[str, Any]:
        """As the kernels take them."""
        least = -1e30 if self.min_growth is None else self.min_growth
        return {"WEIGHTS": self.weights, "GROWTH": (least, self.max_growth), "MIN_SIDE": self.min_side}
