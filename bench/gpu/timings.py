"""Each op, and then the whole model, beside torchvision: Mask R-CNN R50 on an 800 x 1344 canvas, batch 1."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.models.detection.rpn import concat_box_prediction_layers

from bench.gpu.rig import Findings, Rig, plan_for
from deploycc.evaluate.bench import interleave
from deploycc.forms import form_of
from deploycc.forms.plans import paste_parameters, paste_plan, place_plan
from deploycc.ops import Op, PluginOp
from deploycc.ops.resize_pad import resize_parameters, resize_plan
from deploycc.ops.torch_op import executed_by


def race(rig: Rig, ours: Callable[[], Any], **peers: Callable[[], Any]) -> dict[str, float]:
    """Median milliseconds. Ours is replayed as a graph, as in an engine; the peers cannot be captured."""
    repeats = 1 if rig.toy else 10  # Spreads the cost of waiting for the GPU.

    def timed(work: Callable[[], Any], _: None) -> None:
        for _repeat in range(repeats):
            work()
        rig.synchronize()

    contenders = {name: partial(timed, work) for name, work in {"ours": rig.captured(ours), **peers}.items()}
    return {
        f"{name}_ms": float(np.median(times)) / repeats
        for name, times in interleave(contenders, [None], rig.seconds).items()
    }


@torch.no_grad()
def run(rig: Rig) -> Findings:
    source, picture = rig.full_size(), rig.wide_picture()
    original, preprocess = (picture.shape[0], picture.shape[1]), source.preprocess()
    size = preprocess.resized(original)
    whole, module = rig.with_plans(source, torch.float16), source.deployable().to(rig.device)
    model = source.module.to(rig.device)
    pixels = torch.from_numpy(picture).to(rig.device)
    floats = [pixels.permute(2, 0, 1).contiguous() / 255]

    parameters: dict[str, Any] = resize_parameters(picture, size, preprocess.canvas(size))
    resize = partial(rig.launch, resize_plan(), [pixels.flatten(1)], 0, **parameters)
    yield "resize_pad", race(rig, resize, torchvision=lambda: model.transform(floats))
    images, sizes, _ = (tensor[None] for tensor in resize())

    calls: list[tuple[PluginOp, Sequence[Tensor]]] = []

    def record(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
        calls.extend([(op, inputs)] if isinstance(op, PluginOp) else [])
        return op.reference(*inputs)

    with executed_by(record):
        count, boxes, _, _, masks = module(images, sizes)
    found = int(count)
    yield "detections", found

    def proposals(_images: Tensor, _sizes: Tensor, *heads: Tensor) -> Any:
        a = heads[0].shape[1] // 5
        anchors = model.rpn.anchor_generator(ImageList(images, [size]), heads)
        logits, deltas = concat_box_prediction_layers([h[:, :a] for h in heads], [h[:, a:] for h in heads])
        decoded = model.rpn.box_coder.decode(deltas, anchors).view(1, -1, 4)
        return model.rpn.filter_proposals(decoded, logits, [size], [h[0, :a].numel() for h in heads])

    def pool(pooler: Any, rois: Tensor, _index: Tensor, *features: Tensor) -> Any:
        return pooler(dict(zip(pooler.featmap_names, features, strict=False)), [rois], [size])

    def box_nms(logits: Tensor, deltas: Tensor, rois: Tensor, *_: Tensor) -> Any:
        return model.roi_heads.postprocess_detections(logits[0], deltas[0], [rois[0]], [size])

    peers: dict[str, Callable[..., Any]] = {
        "proposals": proposals,
        "box_roi_align": partial(pool, model.roi_heads.box_roi_pool),
        "box_nms": box_nms,
        "mask_roi_align": partial(pool, model.roi_heads.mask_roi_pool),
    }
    for (name, peer), (op, inputs) in zip(peers.items(), calls, strict=True):
        halves = [
            x.to(torch.float16, memory_format=torch.channels_last if x.ndim == 4 else torch.contiguous_format)
            if at in op.half_inputs(len(inputs))
            else x
            for at, x in enumerate(inputs)
        ]
        ours = partial(rig.launch, plan_for(op, halves), halves, int(name == "box_roi_align"))
        yield name, race(rig, ours, torchvision=partial(peer, *inputs))

    form = form_of(source.postprocess())
    pasting: dict[str, Any] = paste_parameters(size, original)
    place = partial(rig.launch, place_plan(form), [count[0], boxes[0]], 0, **pasting)
    placed, windows, offsets = place()
    pasting |= {"count": found, "crop_bytes": int(offsets[-1])}
    paste = partial(rig.launch, paste_plan(form), [masks[0], placed, windows, offsets], 0, **pasting)
    theirs = partial(paste_masks_in_image, masks[0, :found, None], placed[:found], original)
    yield "paste_masks", race(rig, lambda: (place(), paste()), torchvision=theirs)

    def autocast() -> Any:
        with torch.autocast(rig.device, torch.float16):
            return model(floats)

    def ours_in_full() -> Any:
        return resize(), whole(images, sizes), place(), paste()

    yield (
        "whole_model_on_device",
        race(rig, ours_in_full, eager_fp32=lambda: model(floats), eager_fp16=autocast),
    )
