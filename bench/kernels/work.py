"""One op on one input: its plans, how its results are checked, its peer in PyTorch, and the bytes that it must move."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bench.cases import Case, assert_same
from bench.gpu.plans import Bound, plan_for
from bench.gpu.rig import Rig
from bench.kernels import peers
from deploycc.bundle.manifest import Resampler, Size
from deploycc.data.detections import Detections
from deploycc.forms.base import Form
from deploycc.forms.plans import paste_parameters, paste_plan, place_plan, unpack
from deploycc.ops.resize_pad import resize_pad, resize_parameters, resize_plan
from deploycc.plans.builder import ceil_div
from deploycc.plans.schema import Kernel, Launch, Plan, Pointer, evaluate

Tensors = Mapping[str, Tensor]


class Step(NamedTuple):
    """A launch, with its sizes worked out."""

    kernel: Kernel
    grid: tuple[int, ...]
    integers: Mapping[str, int]  # The kernel's constants and arguments, with the first of each tuple.
    touched: Mapping[tuple[int, int], float]  # Bytes by plan and slot.

    @property
    def name(self) -> str:
        return self.kernel.source.rpartition(":")[2]


@dataclass(frozen=True)
class Work:
    # Written anew at each call, so that they take the current tuning. One reads an earlier one's outputs by name.
    plans: Callable[[], Sequence[Plan]]
    inputs: Tensors  # On the CPU. A tensor that has no name goes by its slot's number.
    check: Callable[[Tensors], None]  # Takes the outputs, on the CPU.
    peer: Callable[[str], peers.Peer | None]  # For a device.
    variant: int = 0
    parameters: Mapping[str, int] = field(default_factory=dict)
    # For a tensor of which only part is touched, that part's share, by the name of a kernel's parameter.
    shares: Mapping[str, float] = field(default_factory=dict)

    def bind(self, rig: Rig, plans: Sequence[Plan]) -> tuple[list[Bound], dict[str, Tensor]]:
        """Run the plans on dirty memory. Returns them, ready to run again, and their outputs on the CPU."""
        values, bound = {name: tensor.to(rig.device) for name, tensor in self.inputs.items()}, []
        outputs: dict[str, Tensor] = {}
        for plan in plans:
            names, parameters = _names(plan), dict(self.parameters)
            if "offsets" in outputs:  # As a runtime does. `self.parameters` has the CPU's figure.
                parameters["crop_bytes"] = int(outputs["offsets"][-1])
            inputs = [(values | outputs)[name] for name in names[: len(plan.inputs)]]
            bound.append(rig.bind(plan, inputs, self.variant, dirty=True, **parameters))
            bound[-1].launch()
            outputs |= dict(zip(names[len(inputs) :], bound[-1].outputs(), strict=True))
        return bound, {name: tensor.to("cpu", copy=True) for name, tensor in outputs.items()}

    def steps(self, plans: Sequence[Plan]) -> Iterator[Step]:
        shapes = {name: tuple(tensor.shape) for name, tensor in self.inputs.items()}
        for number, plan in enumerate(plans):
            names, slots = _names(plan), (*plan.inputs, *plan.outputs, *plan.scratch)
            sizes = plan.bind([shapes[name] for name in names[: len(plan.inputs)]]) | dict(self.parameters)
            shapes |= {name: slot.dims(sizes) for name, slot in zip(names, slots, strict=False)}
            for launch in plan.variants[self.variant].launches:
                kernel = plan.kernels[launch.kernel]
                integers = {name: value for name, value in kernel.constants.items() if isinstance(value, int)}
                touched: dict[tuple[int, int], float] = {}
                for name, item in _arguments(kernel, launch):
                    if isinstance(item, Pointer):
                        whole = slots[item.slot].nbytes(sizes)
                        touched.setdefault((number, item.slot), whole * self.shares.get(name, 1))
                    else:
                        integers.setdefault(name, evaluate(item, sizes))
                yield Step(kernel, tuple(evaluate(extent, sizes) for extent in launch.grid), integers, touched)

    def floor_bytes(self, plans: Sequence[Plan]) -> int:
        """To read the inputs and write the outputs once."""
        ends = [len(plan.inputs) + len(plan.outputs) for plan in plans]
        touched = {slot: size for step in self.steps(plans) for slot, size in step.touched.items()}
        return round(sum(size for (plan, slot), size in touched.items() if slot < ends[plan]))


def _names(plan: Plan) -> list[str]:
    return [slot.name or str(at) for at, slot in enumerate((*plan.inputs, *plan.outputs))]


def _arguments(kernel: Kernel, launch: Launch) -> Iterator[tuple[str, Any]]:
    names = [name for name, kind in kernel.signature.items() for _ in ([kind] if isinstance(kind, str) else kind)]
    return zip(names, launch.arguments, strict=True)


def op_work(case: Case, variant: int = 0, **shares: float) -> Work:
    expected = cache(lambda: case.op.reference(*case.inputs))
    return Work(
        lambda: [plan_for(*case)],
        {str(at): tensor for at, tensor in enumerate(case.inputs)},
        lambda outputs: assert_same([*outputs.values()], expected()),
        lambda device: peers.of_op(case.op, [tensor.to(device) for tensor in case.inputs], expected()),
        variant,
        shares=shares,
    )


def resize_work(image: Any, size: Size, canvas: Size, resampler: Resampler) -> Work:
    expected = cache(lambda: torch.from_numpy(resize_pad(image, size, canvas, resampler)))

    def check(outputs: Tensors) -> None:
        torch.testing.assert_close(outputs["images"], expected(), rtol=0, atol=0.05)
        assert outputs["image_sizes"].tolist() == [*size]

    return Work(
        lambda: [resize_plan(resampler)],
        {"pixels": torch.from_numpy(image).flatten(1)},
        check,
        lambda device: peers.of_resize(torch.from_numpy(image).to(device), size, resampler, expected()),
        parameters=resize_parameters(image, size, canvas),
    )


def paste_work(form: Form, outputs: Mapping[str, Any], size: Size, source: Size) -> Work:
    """`outputs` are an engine's for one image."""
    count, k = int(outputs["count"][0]), form.settings.max_detections
    placed = form.place(outputs["boxes"][:count], outputs[form.output or "boxes"], size, source)
    expected = Detections.from_placed(placed, np.ones(k), np.ones(k), source)

    def check(results: Tensors) -> None:
        arrays = {name: tensor.numpy() for name, tensor in results.items()}
        actual = Detections.from_placed(unpack(arrays, count, arrays.get("crops")), np.ones(k), np.ones(k), source)
        np.testing.assert_allclose(actual.boxes, expected.boxes, rtol=1e-5, atol=form.boxes_from_masks + 2e-4)
        if actual.keypoints is not None:
            np.testing.assert_allclose(actual.keypoints, np.asarray(expected.keypoints), rtol=1e-5)
        if actual.masks is not None:
            wrong = np.count_nonzero(actual.masks != expected.masks)
            assert wrong <= 1e-5 * sum(crop.size for crop in expected.crops), f"{wrong} pixels differ"

    inputs = {name: torch.from_numpy(array) for name, array in outputs.items()}
    crop_bytes = sum(len(crop) * ceil_div(crop.shape[1], 16) * 16 for crop in placed.crops or ())
    return Work(
        lambda: [place_plan(form), *([paste_plan(form)] if form.has_masks else [])],
        inputs,
        check,
        lambda device: peers.of_paste(form, inputs[form.output or "boxes"].to(device), size, expected),
        parameters=paste_parameters(size, source) | {"count": count, "crop_bytes": crop_bytes},
        shares={} if form.name == "segments" else {"shapes": count / k},
    )
