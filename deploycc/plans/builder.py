"""Write a launch plan as if launching the kernels: sizes are symbolic and launches are recorded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from deploycc.plans import sources, tuning
from deploycc.plans.schema import ARITHMETIC, DType, Kernel, Launch, Layout, Plan, Pointer, Slot, Variant

_TRITON_TYPES = {"float32": "fp32", "float16": "fp16", "int32": "i32", "int64": "i64", "int8": "i8", "uint8": "u8"}


class Spec(NamedTuple):
    """A tensor's type and shape. A dimension is an int, a symbolic size, or None where it varies."""

    dtype: DType
    shape: tuple[Any, ...]


@dataclass(frozen=True)
class Size:
    """An integer that is known only at launch."""

    expr: Any

    def __add__(self, other: Size | int) -> Size | int:
        return combine("add", self, other)

    def __mul__(self, other: Size | int) -> Size | int:
        return combine("mul", self, other)

    def __sub__(self, other: Size | int) -> Size | int:
        return self + other * -1

    def __floordiv__(self, other: Size | int) -> Size | int:
        return combine("floor_div", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


def _expr(size: Size | int) -> Any:
    return size.expr if isinstance(size, Size) else size


def combine(operation: str, a: Size | int, b: Size | int) -> Size | int:
    if isinstance(a, int) and isinstance(b, int):
        return ARITHMETIC[operation](a, b)
    return Size((operation, _expr(a), _expr(b)))


def ceil_div(a: Size | int, b: Size | int) -> Any:
    return combine("ceil_div", a, b)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor of the plan being written."""

    dtype: DType
    shape: tuple[Any, ...]
    aligned: bool = True  # To 16 bytes, which lets Triton use wide loads and stores.
    name: str = ""

    @property
    def channels_last(self) -> Layout:
        """The layout in which TensorRT's convolutions keep a pixel's channels together, for this type."""
        return "chw32" if self.dtype == "int8" else "hwc8" if self.dtype == "float16" else "hwc"


class PlanBuilder:
    """Declare inputs, outputs and scratch; then start each variant and record its launches."""

    def __init__(self, op: str) -> None:
        self._op = op
        self._tuning = tuning.current()
        self._inputs: list[Buffer] = []
        self._outputs: list[Buffer] = []
        self._scratch: list[Buffer] = []
        self._kernels: list[Kernel] = []
        self._variants: list[tuple[Mapping[Buffer, Layout], list[Launch]]] = []

    def input(self, dtype: DType, shape: Sequence[int | None], *, aligned: bool = True, name: str = "") -> Buffer:
        prefix = f"input{len(self._inputs)}"
        dims = tuple(Size(f"{prefix}.{axis}") if dim is None else dim for axis, dim in enumerate(shape))
        self._inputs.append(Buffer(dtype, dims, aligned, name))
        return self._inputs[-1]

    def output(self, dtype: DType, shape: Sequence[Size | int], *, aligned: bool = True, name: str = "") -> Buffer:
        self._outputs.append(Buffer(dtype, tuple(shape), aligned, name))
        return self._outputs[-1]

    def scratch(self, dtype: DType, *shape: Size | int) -> Buffer:
        """Its size must not shrink as inputs grow, since TensorRT sizes the workspace for the largest."""
        self._scratch.append(Buffer(dtype, shape))
        return self._scratch[-1]

    def variant(self, layouts: Mapping[Buffer, Layout] | None = None) -> None:
        """Start the launches for these layouts. Tensors that are not named are linear."""
        self._variants.append((layouts or {}, []))

    def tile(self, source: str, **options: Sequence[int]) -> dict[str, int]:
        """A value for each of a kernel's tile dimensions: its first option, unless a sweep has found a faster one.

        Every option must give the same results. Call it after `variant`, as each is tuned by itself.
        """
        types = ",".join(sorted({buffer.dtype for buffer in self._inputs}))
        launch = f"{self._op}({types}) {len(self._variants) - 1} {source.rpartition(':')[2]}"
        return {name: self._tuning.choose(launch, name, values) for name, values in options.items()}

    def launch(self, source: Any, grid: Sequence[Size | int], *, warps: int = 4, **arguments: Any) -> None:
        """Record a launch of `module:function`, or of a Triton function itself, whose signature sorts the arguments.

        Upper-case arguments are compile-time constants. The others are buffers, integers or tuples of
        either, and must be given in the order of the kernel's parameters. A sweep may halve or double `warps`.
        """
        fixed = {name for name in arguments if name.isupper()}
        if not isinstance(source, str):
            (arguments, fixed), source = sources.bind(source, arguments), sources.hand_over(source)
        if not self._variants:
            self.variant()
        warps = self.tile(source, warps=(warps, *(n for n in (warps // 2, warps * 2) if 1 <= n <= 32)))["warps"]
        slots = [*self._inputs, *self._outputs, *self._scratch]
        signature: dict[str, str | tuple[str, ...]] = {}
        values: list[Any] = []
        for name, value in arguments.items():
            if name not in fixed:
                many = isinstance(value, tuple | list)
                signature[name] = tuple(map(_triton_type, value)) if many else _triton_type(value)
                values += value if many else [value]
        constants = {name: value for name, value in arguments.items() if name in fixed}
        kernel = Kernel(source=source, signature=signature, constants=constants, warps=warps)
        if kernel not in self._kernels:
            self._kernels.append(kernel)
        x, y, z = map(_expr, (*grid, 1, 1)[:3])
        flat = tuple(Pointer(slot=slots.index(v)) if isinstance(v, Buffer) else _expr(v) for v in values)
        self._variants[-1][1].append(Launch(kernel=self._kernels.index(kernel), grid=(x, y, z), arguments=flat))

    def finish(self) -> Plan:
        def slots(buffers: list[Buffer]) -> tuple[Slot, ...]:
            return tuple(Slot(dtype=b.dtype, shape=tuple(map(_expr, b.shape)), name=b.name) for b in buffers)

        variants = tuple(
            Variant(
                layouts=tuple(layouts.get(buffer, "linear") for buffer in self._inputs + self._outputs),
                launches=tuple(launches),
            )
            for layouts, launches in self._variants
        )
        return Plan(
            op=self._op,
            inputs=slots(self._inputs),
            outputs=slots(self._outputs),
            scratch=slots(self._scratch),
            kernels=tuple(self._kernels),
            variants=variants,
        )


def _triton_type(value: Buffer | Size | int) -> str:
    if isinstance(value, Buffer):
        return f"*{_TRITON_TYPES[value.dtype]}" + (":16" if value.aligned else "")
    return "i32"
