"""The launch plan format. Plugin nodes and engines carry it as JSON; docs/plugins.md describes it."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from typing_extensions import TypeAliasType

from deploycc.errors import UnavailableError
from deploycc.record import Record

T = TypeVar("T")

DType = Literal["float32", "float16", "int32", "int64", "int8", "uint8"]
# Shapes are always given as N, C, H, W. In memory `hwc` is N, H, W, C, `hwc8` also pads C to 8,
# and `chw32` is N, C / 32, H, W, 32.
Layout = Literal["linear", "hwc", "hwc8", "chw32"]
Operation = Literal["add", "mul", "floor_div", "ceil_div", "min", "max"]
# A constant, the name of an input dimension or of a parameter, or an operation on two expressions.
Expr = TypeAliasType("Expr", "int | str | tuple[Operation, Expr, Expr]")

ARITHMETIC: Mapping[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floor_div": operator.floordiv,
    "ceil_div": lambda a, b: -(-a // b),
    "min": min,
    "max": max,
}
SCRATCH_ALIGNMENT = 256

# One TensorRT plugin runs every plan. Engines find it by these names, so they must never change.
PLUGIN_NAME, PLUGIN_VERSION, PLUGIN_NAMESPACE, PLUGIN_FIELD = "LaunchPlan", "1", "deploycc", "plan"


def fold(expr: Any, leaf: Callable[[int | str], T], apply: Callable[[str, T, T], T]) -> T:
    """Evaluate an expression in any arithmetic: integers, or TensorRT's symbolic dimensions."""
    if isinstance(expr, tuple):
        return apply(expr[0], fold(expr[1], leaf, apply), fold(expr[2], leaf, apply))
    return leaf(expr)


def evaluate(expr: Any, sizes: Mapping[str, int]) -> int:
    return fold(
        expr,
        lambda leaf: sizes[leaf] if isinstance(leaf, str) else leaf,
        lambda operation, a, b: ARITHMETIC[operation](a, b),
    )


def channel_group(channels: int, layout: Layout) -> int:
    """The G for which a layout is N, C / G, H, W, G: how many channels of a pixel lie together."""
    return {"linear": 1, "hwc": channels, "hwc8": -(-channels // 8) * 8, "chw32": 32}[layout]


class Slot(Record):
    """A tensor that kernels read or write. Each dimension of an input is a constant or a name."""

    dtype: DType
    shape: tuple[Expr, ...]
    name: str = ""  # For the plans that a runtime launches itself.

    def dims(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(evaluate(dim, sizes) for dim in self.shape)

    def nbytes(self, sizes: Mapping[str, int]) -> int:
        """In the linear layout."""
        return math.prod(self.dims(sizes)) * np.dtype(self.dtype).itemsize


class KernelImage(Record):
    """A kernel compiled for one GPU architecture."""

    cubin: bytes
    entry: str
    shared_bytes: int
    parameters: int  # Triton appends pointers of its own, which are passed as null.


class Kernel(Record):
    """A Triton function with its compile-time choices made."""

    source: str  # module:function. Only the compiler and the interpreter use it, on plans they just made.
    # Triton types by parameter, a list for a tuple. A ":16" suffix promises 16-byte alignment.
    signature: dict[str, str | tuple[str, ...]]
    constants: dict[str, bool | int | float | tuple[int, ...] | tuple[float, ...]]
    warps: int
    images: dict[int, KernelImage] = {}  # noqa: RUF012 (pydantic copies defaults)

    def image_for(self, sm: int) -> KernelImage:
        """From sm 90 on, Triton's code runs on its own architecture only; before, also on later minors."""
        usable = [built for built in self.images if built == sm or (built // 10 == sm // 10 and built < sm < 90)]
        if not usable:
            raise UnavailableError(
                f"The plugin kernels were compiled for sm {', '.join(map(str, self.images))}, but this GPU "
                f"is sm {sm}. Rebuild with `deploycc build-engine BUNDLE --sm {sm}`."
            )
        return self.images[max(usable)]


class Pointer(Record):
    """An argument that is a tensor's address. Slots count inputs, then outputs, then scratch."""

    slot: int


class Launch(Record):
    kernel: int
    grid: tuple[Expr, Expr, Expr]
    arguments: tuple[Pointer | Expr, ...]  # In the kernel's order, tuples flattened. Integers are 32-bit.


class Variant(Record):
    """The launches for one choice of layouts, given for each input and then each output."""

    layouts: tuple[Layout, ...]
    launches: tuple[Launch, ...]


class Plan(Record):
    version: Literal[1] = 1
    op: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    scratch: tuple[Slot, ...]  # Laid out in the workspace in this order. Its content on entry is arbitrary.
    kernels: tuple[Kernel, ...]
    variants: tuple[Variant, ...]  # Fastest first.

    def bind(self, shapes: Sequence[Sequence[T]]) -> dict[str, T]:
        """The value of each named dimension, given the inputs' shapes."""
        return {
            name: shape[axis]
            for slot, shape in zip(self.inputs, shapes, strict=True)
            for axis, name in enumerate(slot.shape)
            if isinstance(name, str)
        }

    def workspace(self, sizes: Mapping[str, int]) -> tuple[list[int], int]:
        """The byte offset of each scratch tensor, and the total."""
        offsets, total = [], 0
        for slot in self.scratch:
            offsets.append(total)
            total += -(-slot.nbytes(sizes) // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        return offsets, total

    def variant(self, layouts: Sequence[str]) -> Variant:
        return next(variant for variant in self.variants if variant.layouts == tuple(layouts))
