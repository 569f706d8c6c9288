"""Each kernel against its reference, launched through its compiled plan, in every layout, on dirty memory."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, get_args

import numpy as np
import torch

from bench import cases
from bench.cases import Case, as_int8, assert_same, box_nms_case, form_case, proposals_case, roi_align_case
from bench.gpu.rig import Findings, Rig, plan_for
from deploycc.bundle.manifest import Form, Resampler
from deploycc.forms.plans import place_by_plans
from deploycc.ops.resize_pad import resize_pad, resize_parameters, resize_plan
from deploycc.plans.schema import Plan
from deploycc.runtime.detections import Detections


def _cases(toy: bool) -> Iterator[tuple[str, Case]]:
    canvas = (32, 64) if toy else (800, 1344)
    rois, k, channels, classes = (3, 8, 8, 3) if toy else (1000, 1000, 256, 91)
    pool = partial(roi_align_case, 0, rois=rois, channels=channels, canvas=canvas, size=(7, 7))
    rpn = partial(proposals_case, 0, canvas=canvas, levels=1 if toy else 5, pre_nms_top_k=k, post_nms_top_k=k)
    nms = partial(box_nms_case, 0, rois=rois, classes=classes)
    yield "roi_align/fp16", pool(dtype=torch.float16)
    yield "roi_align/int8", as_int8(pool())
    yield "proposals/fp16", rpn(dtype=torch.float16)
    yield "box_nms/fp16", nms(dtype=torch.float16)
    grids, cells, top = ((2,), (8, 8), 4) if toy else ((40, 36, 24, 16, 12), (200, 336), 500)
    masks = partial(
        cases.mask_nms_case, 0, grids=grids, size=cells, classes=classes, share=0.3 if toy else 0.002, pre_nms_top_k=top
    )
    yield "mask_nms/dynamic fp16", masks("dynamic", channels=channels, dtype=torch.float16)
    yield "top_k", cases.top_k_case(0, lengths=(30, 5) if toy else (1344000, 336000, 84000, 21840, 77), k=k)
    yield "class_nms", cases.class_nms_case(0, rows=5 * rois, classes=classes, share=0.3 if toy else 0.01)
    yield (
        "panoptic_merge/fp16",
        cases.panoptic_case(0, slots=4 if toy else 128, side=3 if toy else 161, dtype=torch.float16),
    )
    if not toy:
        yield "mask_nms/levels fp16", masks("levels", channels=channels, dtype=torch.float16)
        yield "mask_nms/levels fp32", masks("levels", size=(50, 83))
        yield "mask_nms/product linear", masks("product", method="linear")
        yield "mask_nms/given greedy", masks("given", grids=(20, 10), classes=2, share=0.9, method="greedy")
        yield "mask_nms/empty", masks("dynamic", share=0)
        yield "top_k/ties", cases.top_k_case(0, lengths=(200_000,), k=6000, distinct=3)
        yield "panoptic_merge/fp32", cases.panoptic_case(0, slots=128, side=65)
        yield "roi_align/fp32", pool(rois=100, size=(14, 14))
        yield "roi_align/int8 to fp16", as_int8(pool(rois=100, size=(14, 14)), None)
        yield "roi_align/adaptive", pool(rois=100, channels=20, samples=0, aligned=True)
        yield "roi_align/max", pool(rois=100, channels=20, samples=0, mode="max")
        yield "proposals/fp32", rpn()
        yield "proposals/ties", rpn(distinct_logits=3)
        yield "proposals/small", rpn(canvas=(64, 96))
        yield "proposals/6000", rpn(levels=1, batch=1, pre_nms_top_k=6000)
        yield "box_nms/fp32", nms()
        yield "box_nms/empty", nms(sharpness=0.01)
        yield "box_nms/crowded", nms(score_threshold=0.001)


def _check_op(rig: Rig, case: Case) -> None:
    expected, inputs = case.op.reference(*case.inputs), [tensor.to(rig.device) for tensor in case.inputs]
    plan = plan_for(case.op, inputs)
    for variant in range(len(plan.variants)):
        first = rig.launch(plan, inputs, variant, dirty=True)
        assert_same(first, expected)
        for _ in range(1 if rig.toy else 20):  # A race shows as a result that varies.
            assert all(map(torch.equal, rig.launch(plan, inputs, variant), first)), "results vary between runs"


def _check_resize(rig: Rig, resampler: Resampler) -> None:
    image, size, canvas = (
        (rig.pictures()[0], (9, 12), (16, 16)) if rig.toy else (rig.wide_picture(), (799, 1333), (800, 1344))
    )
    rows = torch.from_numpy(image).flatten(1).to(rig.device)
    resized = rig.launch(resize_plan(resampler), [rows], dirty=True, **resize_parameters(image, size, canvas))
    expected = torch.from_numpy(resize_pad(image, size, canvas, resampler))
    torch.testing.assert_close(resized[0].cpu(), expected, rtol=0, atol=0.05)
    assert resized[1].tolist() == [*size]


def _check_paste(rig: Rig, name: str) -> None:
    size, source, count, k = ((20, 30), (25, 40), 2, 3) if rig.toy else ((555, 1333), (1000, 2400), 70, 100)
    form, outputs = form_case(0, name, k=k, count=count, size=size)

    def launch(plan: Plan, inputs: list[Any], **sizes: int) -> list[Any]:
        tensors = [torch.from_numpy(array).to(rig.device) for array in inputs]
        return [tensor.cpu().numpy() for tensor in rig.launch(plan, tensors, dirty=True, **sizes)]

    ways = (
        place_by_plans(launch, form, outputs, size, source),
        form.place(outputs["boxes"][:count], outputs[form.output or "boxes"], size, source),
    )
    actual, expected = (Detections.from_placed(placed, np.ones(k), np.ones(k), source) for placed in ways)
    np.testing.assert_allclose(actual.boxes, expected.boxes, rtol=1e-5, atol=form.boxes_from_masks + 2e-4)
    if actual.masks is not None:
        wrong = np.count_nonzero(actual.masks != expected.masks)
        assert wrong <= 1e-5 * sum(crop.size for crop in expected.crops), f"{wrong} pixels differ"


def run(rig: Rig) -> Findings:
    """One wrong kernel does not hide the state of the others."""
    checks: dict[str, Callable[[], Any]] = {name: partial(_check_op, rig, case) for name, case in _cases(rig.toy)}
    checks |= {f"resize_pad/{name}": partial(_check_resize, rig, name) for name in get_args(Resampler)}
    checks |= {f"paste/{name}": partial(_check_paste, rig, name) for name in get_args(Form)}
    failed = []
    for name, check in checks.items():
        try:
            check()
            yield name, "equal"
        except AssertionError as error:
            failed.append(name)
            yield name, str(error)
    assert not failed, f"These differ from their references: {', '.join(failed)}"
