"""Each op on the model's own tensors, and then the whole model, beside torchvision: Mask R-CNN R50, batch 1."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bench.cases import Case
from bench.gpu.rig import Findings, Rig, unmarked
from bench.kernels.timing import clock_of, measure
from bench.kernels.work import op_work, paste_work, resize_work
from deploycc.forms import form_of
from deploycc.ops import Op, PluginOp
from deploycc.ops.resize_pad import resize_pad
from deploycc.ops.torch_op import executed_by

_PLUGINS = ("proposals", "box_roi_align", "box_nms", "mask_roi_align")


@torch.no_grad()
def run(rig: Rig) -> Findings:
    source, picture = rig.full_size(), rig.wide_picture()
    original, preprocess = (picture.shape[0], picture.shape[1]), source.preprocess()
    size = preprocess.resized(original)
    canvas = preprocess.canvas(size)
    images, sizes = torch.from_numpy(resize_pad(picture, size, canvas))[None], torch.tensor([size]).int()
    cases: list[Case] = []

    def record(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
        if isinstance(op, PluginOp):
            cases.append(
                Case(op, [x.half() if at in op.half_inputs(len(inputs)) else x for at, x in enumerate(inputs)])
            )
        # Padding rows stay in, as they do in an engine.
        return op.reference(*inputs) if isinstance(op, PluginOp) else unmarked(op, inputs)

    with executed_by(record):
        count, boxes, _, _, masks = (tensor[0].numpy() for tensor in source.deployable()(images, sizes))
    yield "detections", int(count[0])

    # The box head flattens its input, so it takes the variant with linear output.
    works = {name: op_work(case, int(name == "box_roi_align")) for name, case in zip(_PLUGINS, cases, strict=True)}
    works["resize_pad"] = resize_work(picture, size, canvas, preprocess.resampler)
    outputs = {"count": count, "boxes": boxes, "masks": masks}
    works["paste_masks"] = paste_work(form_of(source.postprocess()), outputs, size, original)
    for name, work in works.items():
        yield name, (row := measure(rig, work))
        yield f"{name}_over_torchvision", row["speedup"]
    bound = {name: work.bind(rig, work.plans())[0] for name, work in works.items()}
    # Back to back, so that none finds its inputs in the cache from its own last run.
    yield "plugins_ms", rig.race({"ms": clock_of(rig, [plan for name in _PLUGINS for plan in bound[name]])})["ms"]

    whole, model = rig.with_plans(source, torch.float16), source.module.to(rig.device)
    floats = [torch.from_numpy(picture).to(rig.device).permute(2, 0, 1).contiguous() / 255]
    (resize,), (place, paste) = bound["resize_pad"], bound["paste_masks"]
    resized = [tensor[None] for tensor in resize.outputs()[:2]]

    def autocast() -> Any:
        with torch.autocast(rig.device, torch.float16):
            return model(floats)

    def ours() -> None:
        resize.launch()
        whole(*resized)
        place.launch()
        paste.launch()

    clocks = {
        "ours_ms": rig.milliseconds(ours, capture=True),
        "eager_fp32_ms": rig.milliseconds(lambda: model(floats), capture=False),
        "eager_fp16_ms": rig.milliseconds(autocast, capture=False),
    }
    yield "whole_model_on_device", rig.race(clocks)
