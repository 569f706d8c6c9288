"""The inputs and outputs of a model that takes and returns raw tensors."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from deploycc.record import Record

DType = Literal["float32", "int64", "int32", "uint8", "bool"]


class Axis(Record):
    """The sizes from `least` to `most` that are multiples of `step`. An engine is tuned for `usual`."""

    least: PositiveInt
    usual: PositiveInt
    most: PositiveInt
    step: PositiveInt = 1
    symbol: str | None = None  # The graph's name for it. Axes with the same name have the same size in a run.

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not all(map(self.holds, (self.least, self.usual, self.most))):
            raise ValueError("sizes must rise, and be multiples of the step")
        return self

    @property
    def varies(self) -> bool:
        return self.least < self.most

    def holds(self, size: int) -> bool:
        return self.least <= size <= self.most and size % self.step == 0

    def __str__(self) -> str:
        return f"{self.least}..{self.most}" + f"/{self.step}" * (self.step > 1) if self.varies else str(self.least)


class Input(Record):
    dtype: DType
    axes: tuple[Axis, ...]

    def shapes(self) -> list[tuple[int, ...]]:
        """The least, the usual and the largest."""
        return [tuple(getattr(axis, bound) for axis in self.axes) for bound in ("least", "usual", "most")]

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.axes))}] {self.dtype}"


class Output(Record):
    dtype: DType
    shape: tuple[NonNegativeInt | None, ...]  # None where it varies.

    def __str__(self) -> str:
        return f"[{', '.join('?' if size is None else str(size) for size in self.shape)}] {self.dtype}"


class Padding(Record):
    """Where an output is padded with zeros."""

    count: str  # The name of an int32 output of shape [1].
    axis: int


class Photos(Record):
    """How a photo becomes the only input: `(pixel / 255 - mean) / std`, in the order of the input's channels."""

    mean: tuple[float, ...]
    std: tuple[PositiveFloat, ...]
    channels: Literal["RGB", "BGR", "L"]
    channels_last: bool

    def __str__(self) -> str:
        mean, std = (", ".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        return f"{'grey' if self.channels == 'L' else self.channels} in 0..1, less {mean}, divided by {std}"
