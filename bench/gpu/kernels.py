"""Each kernel against its reference, launched through its compiled plan, in every layout, on dirty memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import get_args

import torch

from bench import cases
from bench.cases import Case, as_int8, box_nms_case, proposals_case, roi_align_case
from bench.gpu.plans import load_plans
from bench.gpu.rig import Findings, Rig
from bench.kernels.work import Work, op_work, paste_work, resize_work
from deploycc.bundle.manifest import Resampler
from deploycc.ops import BoxCoding

# As in MMDetection, which caps a box's growth from both sides and drops no box for its size.
_CODING = BoxCoding(max_growth=1.0, min_growth=-0.1, min_side=0.0)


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
    heatmaps = partial(cases.keypoints_case, 0, rows=2 if toy else 100, joints=1 if toy else 17, canvas=canvas)
    yield "keypoints/fp16", heatmaps(side=6 if toy else 56, dtype=torch.float16)
    yield "onnx_nms", cases.onnx_nms_case(0, rows=9 if toy else 8400, classes=1 if toy else 80, batch=1)
    if not toy:
        yield "keypoints/fp32", heatmaps(side=56, rows=10)
        yield "onnx_nms/uncapped", cases.onnx_nms_case(0, rows=5000, classes=1, cap=5000)
        yield "onnx_nms/centers", cases.onnx_nms_case(0, rows=70, classes=3, centers=True)
        yield "class_nms/crowded", cases.class_nms_case(0, rows=5000, classes=2, share=0.9)
        for mode in ("max", "corner_max", "pool", "mmcv_pool"):
            yield f"roi_align/{mode}", pool(rois=100, channels=20, samples=0, mode=mode)
        yield "roi_align/adaptive fp16", pool(rois=100, samples=0, aligned=True, dtype=torch.float16)
        yield "roi_align/c4", pool(rois=50, channels=1024, canvas=(200, 336), levels=1, size=(14, 14), samples=0)
        yield "proposals/strides", rpn(canvas=(790, 1330), strides=(4, 8, 16, 32, 64), coding=_CODING)
        yield "proposals/15 anchors", rpn(levels=1, canvas=(200, 336), ratios=tuple(n / 5 for n in range(1, 16)))
        yield "box_nms/background last", nms(first_label=0, coding=_CODING, shift_up_to=0)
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
        yield "proposals/fp32", rpn()
        yield "proposals/ties", rpn(distinct_logits=3)
        yield "proposals/small", rpn(canvas=(64, 96))
        yield "proposals/6000", rpn(levels=1, batch=1, pre_nms_top_k=6000)
        yield "box_nms/fp32", nms()
        yield "box_nms/empty", nms(sharpness=0.01)
        yield "box_nms/crowded", nms(score_threshold=0.001)


def _check(rig: Rig, work: Work) -> None:
    """A race shows as a result that varies."""
    bound, first = work.bind(rig, work.plans())
    work.check(first)
    results = [[tensor.clone() for tensor in plan.outputs()] for plan in bound]
    for _ in range(1 if rig.toy else 20):
        for plan, expected in zip(bound, results, strict=True):
            plan.launch()
            torch.testing.assert_close(plan.outputs(), expected, rtol=0, atol=0, equal_nan=True)


def _works(rig: Rig) -> Iterator[tuple[str, Work]]:
    for name, case in _cases(rig.toy):
        work = op_work(case)
        for variant in range(len(work.plans()[0].variants)):
            yield f"{name}, variant {variant}" if variant else name, replace(work, variant=variant)
    image, size, canvas = rig.wide_picture(), (799, 1333), (800, 1344)
    if rig.toy:
        image, size, canvas = image[:4, :7].copy(), (3, 6), (4, 8)
    for resampler in get_args(Resampler):
        yield f"resize_pad/{resampler}", resize_work(image, size, canvas, resampler)
        if not rig.toy:
            yield f"resize_pad/{resampler} shrinking", resize_work(image, (125, 208), (128, 224), resampler)
    size, source, count, k = ((20, 30), (25, 40), 2, 3) if rig.toy else ((555, 1333), (1000, 2400), 70, 100)
    for name in cases.FORMS:
        yield f"paste/{name}", paste_work(*cases.form_case(0, name, k=k, count=count, size=size), size, source)


def run(rig: Rig) -> Findings:
    """One wrong kernel does not hide the state of the others."""
    works, failed = dict(_works(rig)), []
    if not rig.toy:
        load_plans([plan for work in works.values() for plan in work.plans()])
    for name, work in works.items():
        try:
            _check(rig, work)
            yield name, "equal"
        except AssertionError as error:
            failed.append(name)
            yield name, str(error)
    assert not failed, f"These differ from their references: {', '.join(failed)}"
