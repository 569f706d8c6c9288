"""What an op declares. Importing an op imports neither PyTorch nor Triton."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from deploycc.errors import InputError
from deploycc.ops.body import Body, Value
from deploycc.plans.builder import Buffer, PlanBuilder, Spec
from deploycc.plans.schema import Plan
from deploycc.record import Record

if TYPE_CHECKING:
    from torch import Tensor


class Op(Record):
    """An op's fields are its attributes. Calling it on tensors runs the reference, and exports as one node."""

    _kinds: ClassVar[dict[str, type[Op]]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        Op._kinds[cls.__name__] = cls

    @abstractmethod
    def outputs(self, *inputs: Spec | Buffer) -> list[Spec]:
        """Output types and shapes. A leading None stands for a number of rows that depends on the data."""

    @abstractmethod
    def reference(self, *inputs: Tensor) -> list[Tensor]:
        """The op in plain PyTorch: the oracle for its other forms."""

    @abstractmethod
    def body(self, g: Body, *inputs: Value) -> list[Value]:
        """The op in standard ONNX."""

    def half_inputs(self, inputs: int) -> range:
        """The positions of the inputs that may be FP16. They all have the same type."""
        return range(0)

    @property
    def starts_half(self) -> bool:
        """Whether those inputs become FP16 even if none is yet, because the op is a matrix product of them."""
        return False

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        from deploycc.ops.torch_op import executor

        return executor.get()(self, inputs)

    def dumps(self) -> str:
        return json.dumps({"op": type(self).__name__, **self.model_dump(mode="json")})

    @staticmethod
    def loads(text: str) -> Op:
        fields = json.loads(text)
        name = fields.pop("op")
        if name not in Op._kinds:
            raise InputError(f"The model uses the op {name!r}, which this deploycc lacks. Upgrade deploycc.")
        return Op._kinds[name].model_validate(fields)


class PluginOp(Op):
    """An op that becomes a TensorRT plugin."""

    @abstractmethod
    def launches(self, plan: PlanBuilder, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        """Declare scratch, and record the kernel launches of each layout variant."""

    def plan(self, *inputs: Spec) -> Plan:
        """The launch plan for inputs of these types and shapes, not yet compiled."""
        plan = PlanBuilder(type(self).__name__)
        buffers = [plan.input(*spec) for spec in inputs]
        self.launches(plan, buffers, [plan.output(*spec) for spec in self.outputs(*buffers)])
        return plan.finish()
