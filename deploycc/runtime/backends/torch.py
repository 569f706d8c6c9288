"""The deployable module in PyTorch, on the CPU, with each op's reference."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from deploycc.bundle.manifest import Precision
from deploycc.errors import UnavailableError
from deploycc.models import input_names
from deploycc.ops import Op, PluginOp, Stage
from deploycc.ops.torch_op import executed_by
from deploycc.runtime.backends.base import Arrays, HostBackend
from deploycc.sources.base import Source


class _DenseLayersDone(Exception):
    pass


@torch.no_grad()
def trace_module(module: nn.Module, inputs: Arrays, *, dense_only: bool = False) -> Arrays:
    """A deployable module's marked stages and its outputs. With `dense_only`, it stops at the first op."""
    seen: dict[str, Tensor] = {}

    def execute(op: Op, tensors: Sequence[Tensor]) -> list[Tensor]:
        if isinstance(op, Stage):
            seen[op.name] = tensors[0]
        elif dense_only and isinstance(op, PluginOp):
            raise _DenseLayersDone
        return op.reference(*tensors)

    with executed_by(execute), suppress(_DenseLayersDone):
        outputs = module(*(torch.from_numpy(inputs[name]) for name in input_names(module)))
        seen.update(zip(module.OUTPUTS, outputs, strict=True))  # type: ignore[arg-type]
    return {name: value.detach().numpy() for name, value in seen.items()}


class TorchBackend(HostBackend):
    def __init__(self, source: Source, precision: Precision | None) -> None:
        if precision not in (None, "fp32"):
            raise UnavailableError(f"The torch backend is the FP32 reference. For {precision}, choose another.")
        super().__init__(source.postprocess())
        self.precision = "fp32"
        self._module: Any = source.deployable()

    def run(self, inputs: Arrays, *, stages: bool = False) -> Arrays:
        seen = trace_module(self._module, inputs)
        return seen if stages else {name: seen[name] for name in self._module.OUTPUTS}
