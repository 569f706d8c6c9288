"""The whole trained model as PyTorch layers plus our plans, captured on a blank image and replayed on a busy one."""

from functools import partial

import torch

from bench.gpu.rig import Findings, Rig
from deploycc.bundle.manifest import Precision
from deploycc.data.detections import Detections
from deploycc.evaluate.match import TOLERANCES, compare
from deploycc.forms import form_of
from deploycc.ops.resize_pad import resize_pad

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "fp16": torch.float16}


def run(rig: Rig) -> Findings:
    source = rig.trained()
    preprocess, settings = source.preprocess(), source.postprocess()
    for precision, dtype in DTYPES.items():
        model, tolerance = rig.with_plans(source, dtype), TOLERANCES[precision]
        matched = unmatched = 0
        for picture in rig.pictures():
            original = (picture.shape[0], picture.shape[1])
            size = preprocess.resized(original)
            busy = torch.from_numpy(resize_pad(picture, size, preprocess.canvas(size)))[None]
            images = torch.zeros_like(busy, device=rig.device)
            replay = rig.captured(partial(model, images, torch.tensor([size], dtype=torch.int32, device=rig.device)))
            images.copy_(busy)
            count, *results = (tensor[0].cpu().numpy() for tensor in replay())
            boxes, scores, labels, masks = (result[: count[0]] for result in results)
            found = Detections.from_placed(
                form_of(settings).place(boxes, masks, size, original), scores, labels, original
            )
            comparison = compare(source.detect(picture), found, settings, tolerance)
            matched, unmatched = matched + comparison.matched, unmatched + comparison.unmatched
        yield precision, {"matched": matched, "unmatched": unmatched}
        assert matched and tolerance.allows(matched, unmatched), f"{precision} does not match the source model"
