"""Launch plans on PyTorch's tensors: making, compiling and loading them, and their memory layouts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from deploycc.cuda import require_gpu
from deploycc.ops import LevelTopK, MaskNms, PluginOp
from deploycc.ops.keypoints import Keypoints
from deploycc.ops.mask_makers import DynamicMasks
from deploycc.ops.onnx_nms import OnnxNms
from deploycc.ops.panoptic_merge import PanopticMerge
from deploycc.ops.torch_op import spec_of
from deploycc.plans.builder import Spec
from deploycc.plans.compile import compile_plans
from deploycc.plans.launcher import Launcher
from deploycc.plans.layouts import memory_shape
from deploycc.plans.schema import Layout, Plan, Variant


@dataclass(frozen=True)
class Bound:
    """A plan with its tensors in place."""

    launcher: Launcher
    variant: Variant
    sizes: Mapping[str, int]
    tensors: Sequence[Tensor]  # The inputs and then the outputs, as they lie in memory.
    workspace: Tensor

    def launch(self, first: int | None = None) -> None:
        """Queue the compiled kernels, or only the `first` few, on PyTorch's stream."""
        stream = torch.cuda.current_stream().cuda_stream if self.workspace.is_cuda else 0
        variant = self.variant.model_copy(update={"launches": self.variant.launches[:first]})
        addresses = [tensor.data_ptr() for tensor in self.tensors]
        self.launcher.launch(addresses, self.sizes, stream, self.workspace.data_ptr(), variant)

    def outputs(self) -> list[Tensor]:
        """In their logical shapes. A linear one is the plan's own memory."""
        slots = self.launcher.plan.outputs
        shapes = [slot.dims(self.sizes) for slot in slots]
        return [*map(_from_memory, self.tensors[-len(slots) :], shapes, self.variant.layouts[-len(slots) :])]


def plan_for(op: PluginOp, inputs: Sequence[Tensor]) -> Plan:
    """With the batch and the image's size left open, as in an engine."""

    def opened(at: int, spec: Spec) -> Spec:
        if at in _constant_inputs(op, inputs):
            return spec
        if len(spec.shape) == 4 and not isinstance(op, PanopticMerge | Keypoints):
            return spec._replace(shape=(None, spec.shape[1], None, None))
        if isinstance(op, OnnxNms):
            return spec._replace(shape=[(None, None, 4), (None, None, None), (1,)][min(at, 2)])
        return spec._replace(shape=(None, None) if isinstance(op, LevelTopK) else (None, *spec.shape[1:]))

    return op.plan(*(opened(at, spec_of(tensor)) for at, tensor in enumerate(inputs)))


def _constant_inputs(op: PluginOp, inputs: Sequence[Tensor]) -> tuple[int, ...]:
    """SOLO's fixed kernels and biases."""
    fixed = isinstance(op, MaskNms) and isinstance(op.maker, DynamicMasks) and op.maker.biased
    return (1, len(inputs) - 1) if fixed else ()


_LAUNCHERS: dict[str, Launcher] = {}  # By the JSON of the plan before it is compiled.


def load_plans(plans: Sequence[Plan]) -> None:
    """Compile those that are new, which is quicker for many at once, and load them."""
    new = {key: plan for plan in plans if (key := plan.model_dump_json()) not in _LAUNCHERS}
    compiled = compile_plans([*new.values()], [require_gpu().sm])
    _LAUNCHERS.update(zip(new, map(Launcher, compiled), strict=True))


def launcher_of(plan: Plan) -> Launcher:
    load_plans([plan])
    return _LAUNCHERS[plan.model_dump_json()]


def to_memory(tensor: Tensor, layout: Layout) -> Tensor:
    """Channels-last tensors whose channels need no padding are not copied."""
    if layout == "linear":
        return tensor.contiguous()
    _, groups, _, _, group = memory_shape(tuple(tensor.shape), layout)
    if padding := groups * group - tensor.shape[1]:
        tensor = nn.functional.pad(tensor, (0, 0, 0, 0, 0, padding))
    return tensor.unflatten(1, (groups, group)).permute(0, 1, 3, 4, 2).contiguous()


def _from_memory(memory: Tensor, shape: tuple[int, ...], layout: Layout) -> Tensor:
    return memory if layout == "linear" else memory.permute(0, 1, 4, 2, 3).flatten(1, 2)[:, : shape[1]]
