"""Run a launch plan on the CPU, through Triton's interpreter. It is slow, and meant for checking."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploycc.errors import DeployccError
from deploycc.plans.layouts import from_memory, memory_shape, to_memory
from deploycc.plans.schema import Kernel, Layout, Plan, Pointer, evaluate
from deploycc.plans.sources import kernel_function, receive, sources_of
from deploycc.worker import Worker

# Fresh memory and the margin around each tensor hold this byte: NaN as a float, -1 as an integer. A kernel
# that relies on cleared memory or reads out of range gives wrong results, and one that writes there fails.
_DIRTY = 0xFF
_MARGIN = 4096


class Interpreter(Worker):
    def __init__(self) -> None:
        super().__init__("The Triton interpreter", {"TRITON_INTERPRET": "1"})

    def run(
        self, plan: Plan, inputs: Sequence[NDArray[Any]], variant: int = 0, **parameters: int
    ) -> list[NDArray[Any]]:
        """The plan's outputs. Arrays come and go in their logical shape, whatever the variant's layouts."""
        if sources := sources_of(plan.kernels):
            self.call(f"{receive.__module__}:receive", sources)
        return self.call(f"{__name__}:interpret_plan", plan, inputs, variant, parameters)


def interpret_plan(
    plan: Plan, inputs: Sequence[NDArray[Any]], variant: int, parameters: Mapping[str, int]
) -> list[NDArray[Any]]:
    """Runs in the interpreter's process."""
    sizes = {**plan.bind([array.shape for array in inputs]), **parameters}
    slots = (*plan.inputs, *plan.outputs, *plan.scratch)
    layouts: list[Layout] = [*plan.variants[variant].layouts]
    layouts += ["linear"] * len(plan.scratch)
    blocks, tensors = [], []
    for slot, layout in zip(slots, layouts, strict=True):
        shape = memory_shape(slot.dims(sizes), layout)
        blocks.append(np.full(math.prod(shape) * np.dtype(slot.dtype).itemsize + 2 * _MARGIN, _DIRTY, np.uint8))
        tensors.append(blocks[-1][_MARGIN:-_MARGIN].view(slot.dtype).reshape(shape))
    for array, tensor, layout in zip(inputs, tensors, layouts, strict=False):
        np.copyto(tensor, to_memory(array, layout), casting="no")

    for launch in plan.variants[variant].launches:
        kernel = plan.kernels[launch.kernel]
        values = [tensors[a.slot] if isinstance(a, Pointer) else evaluate(a, sizes) for a in launch.arguments]
        interpret_kernel(kernel, [evaluate(extent, sizes) for extent in launch.grid], values)
        for index, block in enumerate(blocks):
            if (block[:_MARGIN] != _DIRTY).any() or (block[-_MARGIN:] != _DIRTY).any():
                raise DeployccError(f"{kernel.source} wrote outside tensor {index} of {plan.op}.")

    outputs = range(len(inputs), len(inputs) + len(plan.outputs))
    return [from_memory(tensors[i], slots[i].dims(sizes), layouts[i]) for i in outputs]


def interpret_kernel(kernel: Kernel, grid: Sequence[int], values: Sequence[NDArray[Any] | int]) -> None:
    """One launch, with its arguments flattened. The process must have started with TRITON_INTERPRET=1."""
    import torch  # Triton's interpreter takes pointers as torch tensors only.

    remaining = (value if isinstance(value, int) else torch.from_numpy(value) for value in values)
    arguments = {
        name: next(remaining) if isinstance(kind, str) else tuple(next(remaining) for _ in kind)
        for name, kind in kernel.signature.items()
    }
    with np.errstate(all="ignore"):  # Masked lanes divide by zero, as they do on a GPU.
        kernel_function(kernel.source)[tuple(grid)](**arguments, **kernel.constants)
