"""What an op declares. Importing an op imports neither PyTorch nor Triton."""

from __future__ import annotations

import inspect
import itertools
import json
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import ValidationError

from deploycc.errors import InputError, UnavailableError, invalid_fields
from deploycc.ops.body import Body, Value
from deploycc.plans.builder import Buffer, PlanBuilder, Spec
from deploycc.plans.schema import Plan
from deploycc.plans.sources import USER
from deploycc.record import Record

if TYPE_CHECKING:
    from torch import Tensor

_PLUGIN_TYPES = ("float32", "float16", "int32", "int64", "int8")


class Op(Record):
    """An op's fields are its attributes. Calling it on tensors runs the reference, and exports as one node."""

    _kinds: ClassVar[dict[str, type[Op]]] = {}
    _kind: ClassVar[str]
    built_in: ClassVar[bool]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "op" in inspect.get_annotations(cls):
            raise InputError(f"The field name 'op' of {cls.__name__} is reserved. Choose another.")
        cls.built_in = cls.__module__.startswith("deploycc.")
        # A user's op never takes the place of a built-in one, nor of an earlier one with its name.
        own = (f"{USER}{cls.__name__}" + f"#{number}" * (number > 1) for number in itertools.count(1))
        cls._kind = cls.__name__ if cls.built_in else next(kind for kind in own if kind not in Op._kinds)
        Op._kinds[cls._kind] = cls

    @property
    def title(self) -> str:
        """What its nodes are named after."""
        return type(self).__name__

    @abstractmethod
    def outputs(self, *inputs: Spec | Buffer) -> list[Spec]:
        """Output types and shapes. A leading None stands for a number of rows that depends on the data."""

    @abstractmethod
    def reference(self, *inputs: Tensor) -> list[Tensor]:
        """The op in plain PyTorch: the oracle for its other forms."""

    def body(self, g: Body, *inputs: Value) -> list[Value]:
        """The op in standard ONNX. If a user's op has none, export derives it from the reference."""
        raise NotImplementedError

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
        return json.dumps({"op": self._kind, **self.model_dump(mode="json")})

    @staticmethod
    def loads(text: str) -> Op:
        fields = json.loads(text)
        name = fields.pop("op")
        if name not in Op._kinds and name.startswith(USER):
            raise UnavailableError(
                f"The reference of the op {name.removeprefix(USER)} is its owner's code, which a bundle does not hold. "
                "Use the tensorrt or the onnxruntime backend, or give the model that the bundle was exported from."
            )
        if name not in Op._kinds:
            raise InputError(f"The model uses the op {name!r}, which this deploycc lacks. Upgrade deploycc.")
        try:
            return Op._kinds[name].model_validate(fields)
        except ValidationError as error:
            raise InputError(f"The model's op {name} is not valid: {invalid_fields(error)}. Export it again.") from None


class PluginOp(Op):
    """An op that becomes a TensorRT plugin. Subclass it, with `outputs`, `reference` and `launches`."""

    @abstractmethod
    def launches(self, plan: PlanBuilder, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        """Declare scratch, and record the kernel launches of each layout variant."""

    def plan(self, *inputs: Spec) -> Plan:
        """The launch plan for inputs of these types and shapes, not yet compiled."""
        name = type(self).__name__
        plan = PlanBuilder(name if self.built_in else f"{USER}{name}")
        buffers = [plan.input(*spec) for spec in inputs]
        results = [plan.output(*spec) for spec in self.outputs(*buffers)]
        for buffer in (*buffers, *results):
            if buffer.dtype not in _PLUGIN_TYPES:
                raise InputError(
                    f"{name} has a tensor of type {buffer.dtype}, and a plugin takes only {', '.join(_PLUGIN_TYPES)}. "
                    "Cast it outside the op."
                )
        if any(dim is None for buffer in results for dim in buffer.shape):
            raise InputError(f"The shape of an output of {name} depends on the data. Pad it, and return a count too.")
        self.launches(plan, buffers, results)
        return plan.finish()
