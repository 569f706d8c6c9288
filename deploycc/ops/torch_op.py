"""One `torch.library` operator serves every op, so that `torch.export` keeps each as a single node."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from deploycc.errors import InputError
from deploycc.ops.base import Op
from deploycc.plans.builder import Spec


def results_of(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    results = op.reference(*inputs)
    if not isinstance(results, list | tuple):
        raise InputError(f"{type(op).__name__}.reference must return a list of tensors, even if there is only one.")
    return [*results]


@torch.library.custom_op("deploycc::run", mutates_args=())
def run(inputs: list[Tensor], op: str) -> list[Tensor]:
    return results_of(Op.loads(op), inputs)


@run.register_fake
def _shapes(inputs: list[Tensor], op: str) -> list[Tensor]:
    specs = Op.loads(op).outputs(*map(spec_of, inputs))
    if specs[0].shape and specs[0].shape[0] is None:
        # Tracing needs to know that a size is not 0 or 1. The exported layers work for any.
        rows = torch.library.get_ctx().new_dynamic_size(min=2)
        specs = [Spec(dtype, (rows, *shape[1:])) for dtype, shape in specs]
    return [inputs[0].new_empty(shape, dtype=getattr(torch, dtype)) for dtype, shape in specs]


Executor = Callable[[Op, Sequence[Tensor]], list[Tensor]]
executor: ContextVar[Executor] = ContextVar("executor", default=lambda op, inputs: run([*inputs], op.dumps()))


@contextmanager
def executed_by(function: Executor) -> Iterator[None]:
    """Within the block, calling an op calls `function(op, inputs)`: to watch it, or to launch its plan."""
    token = executor.set(function)
    try:
        yield
    finally:
        executor.reset(token)


def spec_of(tensor: Tensor) -> Spec:
    return Spec(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))  # type: ignore[arg-type]
