"""Compare an op's kernels with its reference, on the CPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

from deploycc.errors import DeployccError
from deploycc.ops.base import PluginOp
from deploycc.plans.interpreter import Interpreter

if TYPE_CHECKING:
    from torch import Tensor


def check(op: PluginOp, *inputs: Tensor, rtol: float | None = None, atol: float | None = None) -> None:
    """Raise a `DeployccError` unless the op's kernels give what its reference gives for these inputs.

    Each layout variant runs in Triton's interpreter, so keep the inputs small. Memory starts dirty and has guarded
    margins, which shows up an element left unwritten or a write out of range. Tolerances are `torch.testing`'s.
    """
    import torch

    from deploycc.ops.torch_op import spec_of

    name, inputs = type(op).__name__, tuple(tensor.detach().cpu() for tensor in inputs)
    plan = op.plan(*map(spec_of, inputs))
    expected = op(*inputs)
    declared = [(slot.dtype, slot.shape) for slot in plan.outputs]
    if declared != (found := [tuple(spec_of(tensor)) for tensor in expected]):
        raise DeployccError(f"{name}.outputs declares {declared}, but its reference returns {found}.")
    with Interpreter() as interpreter:
        for number, variant in enumerate(plan.variants):
            results = interpreter.run(plan, [tensor.numpy() for tensor in inputs], number)
            for at, (result, wanted) in enumerate(zip(results, expected, strict=True)):
                try:
                    torch.testing.assert_close(torch.from_numpy(result), wanted, rtol=rtol, atol=atol, equal_nan=True)
                except AssertionError as error:
                    layouts = f", with the layouts {', '.join(variant.layouts)}" * (len(plan.variants) > 1)
                    raise DeployccError(
                        f"The kernels of {name} differ from its reference in output {at}{layouts}. {error}\n"
                        "An element that no kernel wrote shows as NaN or -1."
                    ) from None
