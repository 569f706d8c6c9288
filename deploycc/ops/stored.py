"""A user's op as a bundle holds it: compiled plans and a standard ONNX body, and none of the user's code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import onnx
from pydantic import Field, model_validator

from deploycc.errors import InputError
from deploycc.ops.base import Op, PluginOp
from deploycc.ops.body import Body, Value
from deploycc.plans.builder import Buffer, PlanBuilder, Spec
from deploycc.plans.schema import ARITHMETIC, Plan, fold
from deploycc.plans.sources import USER

if TYPE_CHECKING:
    from torch import Tensor


class StoredOp(PluginOp):
    name: str = Field(pattern=r"^\w+$")
    origin: str  # The user's op, as `dumps` gave it.
    plans: tuple[Plan, ...] = Field(min_length=1)  # For each choice of input types, the exported one first.
    half: tuple[int, int, int]  # The range of `half_inputs`.
    half_first: bool
    function: bytes = b""  # A FunctionProto, for the first plan's types.
    why_no_function: str = ""

    @model_validator(mode="after")
    def _names_no_code(self) -> Self:
        if not all(kernel.source.startswith(USER) and kernel.images for plan in self.plans for kernel in plan.kernels):
            raise ValueError("a stored op's kernels must be compiled, and must not name a module")
        return self

    @property
    def title(self) -> str:
        return f"User_{self.name}"

    def half_inputs(self, inputs: int) -> range:
        return range(*self.half)

    @property
    def starts_half(self) -> bool:
        return self.half_first

    def _plan_for(self, inputs: Sequence[Spec | Buffer]) -> Plan | None:
        types = [tensor.dtype for tensor in inputs]
        return next((plan for plan in self.plans if [slot.dtype for slot in plan.inputs] == types), None)

    def outputs(self, *inputs: Spec | Buffer) -> list[Spec]:
        plan = self._plan_for(inputs) or self.plans[0]
        sizes = plan.bind([tensor.shape for tensor in inputs])

        def dimension(expr: Any) -> Any:
            return fold(expr, lambda leaf: sizes[leaf] if isinstance(leaf, str) else leaf, _apply)

        return [Spec(slot.dtype, tuple(map(dimension, slot.shape))) for slot in plan.outputs]

    def reference(self, *inputs: Tensor) -> list[Tensor]:
        return Op.loads(self.origin).reference(*inputs)

    def body(self, g: Body, *inputs: Value) -> list[Value]:
        if not self.function:
            raise InputError(f"it has no ONNX form ({self.why_no_function})")
        function = onnx.FunctionProto.FromString(self.function)
        for value, slot, name in zip(inputs, self.plans[0].inputs, function.input, strict=True):
            value.to(slot.dtype)
            g.nodes[-1].output[0] = name
        g.nodes.extend(function.node)

        def typed(at: int, result: Value) -> Value:
            """An output whose type differs between the plans has that of an input."""
            types = [plan.outputs[at].dtype for plan in self.plans]
            like = [value for i, value in enumerate(inputs) if [plan.inputs[i].dtype for plan in self.plans] == types]
            return g.CastLike(result, like[0]) if like else result.to(types[0])

        return [typed(at, Value(g, name)) for at, name in enumerate(function.output)]

    def launches(self, plan: PlanBuilder, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        raise NotImplementedError("They were recorded at export.")

    def plan(self, *inputs: Spec) -> Plan:
        if plan := self._plan_for(inputs):
            return plan
        types = ", ".join(spec.dtype for spec in inputs)
        raise InputError(f"The op {self.name} was not compiled for inputs of {types}. Export the model again.")


def _apply(operation: str, a: Any, b: Any) -> Any:
    """On integers, PyTorch's symbolic integers, and sizes that are unknown."""
    if isinstance(a, int) and isinstance(b, int):
        return ARITHMETIC[operation](a, b)
    if not all(type(size).__name__ in ("int", "SymInt") for size in (a, b)):
        return None
    import torch

    symbolic = {"min": torch.sym_min, "max": torch.sym_max, "ceil_div": lambda a, b: (a + b - 1) // b}
    return {**ARITHMETIC, **symbolic}[operation](a, b)
