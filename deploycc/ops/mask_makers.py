"""How `MaskNms` makes the soft mask with a given number. It asks only for those of candidates."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveInt

from deploycc.ops.body import Body, Value
from deploycc.plans.builder import Buffer, power_of_two
from deploycc.record import Record

if TYPE_CHECKING:
    from torch import Tensor

# Every maker has these methods. `inputs` are its own; a mask is [h, w] probabilities.
#   sized_like(inputs)             the input whose last two dimensions are h and w
#   half_inputs(count)             the positions of the inputs that may be FP16
#   make(inputs, image, numbers)   in PyTorch: [n, h, w]. It is differentiable, so training uses it too
#   make_body(g, inputs, numbers)  in ONNX, given one image's inputs as `select_image` returns them: [n, h w]
#   kernel_arguments(inputs)       for `soft_masks` in kernels/mask_makers.py


def _arguments(
    kind: str, maps: Sequence[Buffer], ends: Sequence[int], kernels: Buffer | None = None, biases: Buffer | None = None
) -> dict[str, Any]:
    return {
        "maps": maps,
        "heights": [each.shape[2] for each in maps],
        "widths": [each.shape[3] for each in maps],
        "weights": (kernels or maps[0], biases or maps[0]),  # An input that is not read stands in for a missing one.
        "KIND": ("given", "product", "dynamic").index(kind),
        "ENDS": tuple(ends),
        "CHANNELS": maps[0].shape[1],
        "SHARED_KERNELS": kernels is not None and kernels.shape[0] == 1,
        "BIASED": biases is not None,
        "BLOCK_CHANNELS": max(16, min(32, power_of_two(maps[0].shape[1]))),
    }


class _Maker(Record):
    def sized_like(self, inputs: Sequence[Any]) -> Any:
        return inputs[0]

    def half_inputs(self, inputs: int) -> range:
        return range(inputs)

    def select_image(self, g: Body, inputs: Sequence[Value], image: Value) -> list[Value]:
        return [g.Gather(value, image).to("float32") for value in inputs]


class GivenMasks(_Maker):
    """masks [B, N, h, w], already made."""

    kind: Literal["given"] = "given"

    def make(self, inputs: Sequence[Tensor], image: int, numbers: Tensor) -> Tensor:
        return inputs[0][image, numbers].float()

    def make_body(self, g: Body, inputs: Sequence[Value], numbers: Value) -> Value:
        return g.Flatten(g.Gather(inputs[0], numbers))

    def kernel_arguments(self, inputs: Sequence[Buffer]) -> dict[str, Any]:
        return _arguments(self.kind, inputs, [inputs[0].shape[1]])


class ProductMasks(_Maker):
    """rows, columns [B, sum of S, h, w]: the mask of a cell is its row's map times its column's."""

    kind: Literal["product"] = "product"
    grids: tuple[PositiveInt, ...]  # Each level's S.

    def _factors(self) -> list[Any]:
        """For each cell, the channel of its row and that of its column."""
        starts = itertools.accumulate(self.grids, initial=0)
        levels = [start + np.indices((s, s)).reshape(2, -1) for s, start in zip(self.grids, starts, strict=False)]
        return [*np.concatenate(levels, 1)]

    def make(self, inputs: Sequence[Tensor], image: int, numbers: Tensor) -> Tensor:
        row, column = (
            maps[image, numbers.new_tensor(channels)[numbers]].float()
            for maps, channels in zip(inputs, self._factors(), strict=True)
        )
        return row * column

    def make_body(self, g: Body, inputs: Sequence[Value], numbers: Value) -> Value:
        row, column = (
            g.Gather(maps, g.Gather(channels, numbers)) for maps, channels in zip(inputs, self._factors(), strict=True)
        )
        return g.Flatten(row * column)

    def kernel_arguments(self, inputs: Sequence[Buffer]) -> dict[str, Any]:
        return _arguments(self.kind, inputs, self.grids)


class DynamicMasks(_Maker):
    """kernels [B or 1, N, E], *features [B, E, h', w'], and if `biased`, biases [N].

    A mask is sigmoid(kernel . features + bias) on its group's features, resized bilinearly to the first group's size.
    """

    kind: Literal["dynamic"] = "dynamic"
    groups: tuple[PositiveInt, ...]  # How many consecutive masks each feature map serves.
    biased: bool = False

    def _spans(self) -> list[tuple[int, int]]:
        return [*itertools.pairwise(itertools.accumulate(self.groups, initial=0))]

    def sized_like(self, inputs: Sequence[Any]) -> Any:
        return inputs[1]

    def half_inputs(self, inputs: int) -> range:
        return range(inputs - self.biased)

    def make(self, inputs: Sequence[Tensor], image: int, numbers: Tensor) -> Tensor:
        import torch

        kernels, size = inputs[0][image % len(inputs[0])], inputs[1].shape[2:]
        masks = kernels.new_empty((len(numbers), *size), dtype=torch.float32)
        for features, (start, stop) in zip(inputs[1:], self._spans(), strict=False):
            (mine,) = torch.where((numbers >= start) & (numbers < stop))
            if len(mine):
                logits = kernels[numbers[mine]].float() @ features[image].flatten(1).float()
                logits = logits + inputs[-1][numbers[mine], None] if self.biased else logits
                soft = logits.sigmoid().view(1, -1, *features.shape[2:])
                masks[mine] = torch.nn.functional.interpolate(soft, size, mode="bilinear")[0]
        return masks

    def select_image(self, g: Body, inputs: Sequence[Value], image: Value) -> list[Value]:
        kernels, *rest = inputs
        own = g.Gather(kernels, g.Mod(image, g.Squeeze(kernels.size(0), [0]))).to("float32")
        return [own, *super().select_image(g, rest[: len(self.groups)], image), *rest[len(self.groups) :]]

    def make_body(self, g: Body, inputs: Sequence[Value], numbers: Value) -> Value:
        def made(features: Value, some: Value) -> Value:
            logits = g.MatMul(g.Gather(inputs[0], some), g.Flatten(features))
            return g.Sigmoid(logits + g.Gather(inputs[-1], some).unsqueeze(1) if self.biased else logits)

        if len(self.groups) == 1:
            return made(inputs[1], numbers)
        parts, places, size = [], [], g.Shape(inputs[1], start=1)
        for features, (start, stop) in zip(inputs[1:], self._spans(), strict=False):
            mine = g.Squeeze(g.NonZero((numbers >= start) & (numbers < stop)), [0])
            shape = g.shape(mine.size(0), 1, g.Shape(features, start=1))
            soft = g.Reshape(made(features, g.Gather(numbers, mine)), shape, allowzero=1)
            parts.append(g.Flatten(g.Resize(soft, None, None, size, mode="linear", axes=[2, 3])))
            places.append(mine)
        order = g.TopK(g.Concat(*places, axis=0), numbers.size(0), largest=0, outputs=2)[1]
        return g.Gather(g.Concat(*parts, axis=0), order)

    def kernel_arguments(self, inputs: Sequence[Buffer]) -> dict[str, Any]:
        features, ends = inputs[1 : 1 + len(self.groups)], [stop for _, stop in self._spans()]
        return _arguments(self.kind, features, ends, inputs[0], inputs[-1] if self.biased else None)


MaskMaker = Annotated[GivenMasks | ProductMasks | DynamicMasks, Field(discriminator="kind")]
