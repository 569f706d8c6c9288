"""Run a deployable module with each op's reference, and keep what passes its marked stages."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from deploycc.data.inputs import Arrays
from deploycc.models import input_names
from deploycc.ops import Op, PluginOp, Stage
from deploycc.ops.torch_op import executed_by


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
