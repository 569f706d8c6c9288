"""The plans that a runtime launches around an engine. A bundle keeps them compiled, beside each engine.

Their tensors have names, so a runtime needs to know no form. docs/plugins.md gives the protocol.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from deploycc.bundle.manifest import Manifest, Size
from deploycc.forms import form_of
from deploycc.forms.base import Form, Placed
from deploycc.ops.resize_pad import resize_plan
from deploycc.plans import builder
from deploycc.plans.builder import Buffer, PlanBuilder, ceil_div, combine, power_of_two
from deploycc.plans.schema import Plan
from deploycc.record import Record

_ROW_ALIGNMENT = 16  # The kernels pad each row of a crop to this many bytes.
_RUNS = 128  # A program takes this many runs of _ROW_ALIGNMENT pixels at a time.
_KERNELS = "deploycc.kernels.paste"
_FORMS = ("boxes", "box_masks", "map_masks", "segments", "polygons", "sampled_masks", "keypoints")  # As in the kernels.
_SIZES = ("height", "width", "source_height", "source_width")

Arrays = Mapping[str, NDArray[Any]]


class RuntimePlans(Record):
    resize: Plan
    place: Plan
    paste: Plan | None = None

    @classmethod
    def make(cls, manifest: Manifest) -> Self:
        form = form_of(manifest.postprocess)
        paste = paste_plan(form) if form.has_masks else None
        return cls(resize=resize_plan(manifest.preprocess.resampler), place=place_plan(form), paste=paste)


def paste_parameters(size: Size, source: Size) -> dict[str, int]:
    """The parameters of `place_plan`. `paste_plan` takes these, `count`, and `crop_bytes`: the last offset."""
    return dict(zip(_SIZES, (*size, *source), strict=True))


def _shapes(plan: PlanBuilder, form: Form) -> Buffer:
    return plan.input(*form.spec(), aligned=False, name=form.output or "")


def _geometry(form: Form, shapes: Buffer) -> dict[str, Any]:
    """What each kernel is told about the form and the image."""
    settings = form.settings
    return {
        "shapes": shapes,
        "sizes": [*shapes.shape[-2:], *map(builder.Size, _SIZES)],
        "FORM": _FORMS.index(form.name),
        "EXTENT": settings.mask_size or settings.rays or settings.keypoints or settings.mask_stride or 1,
    }


def place_plan(form: Form) -> Plan:
    """One image's count, boxes and shapes -> boxes in the original image, windows, crop offsets and points."""
    plan, k = PlanBuilder("PlaceBoxes"), form.settings.max_detections
    count, boxes = plan.input("int32", (1,), aligned=False, name="count"), plan.input("float32", (k, 4), name="boxes")
    points = form.name in ("polygons", "keypoints")
    # A tensor that the form does not use is stood in for by one that it does.
    geometry = _geometry(form, _shapes(plan, form) if form.boxes_from_masks or points else boxes)
    placed = windows = offsets = outlines = plan.output("float32", (k, 4), name="placed")
    if form.has_masks:
        windows = plan.output("int32", (k, 4), name="windows")
        offsets = plan.output("int64", (k + 1,), aligned=False, name="offsets")
    if points:
        outlines = plan.output(*form.spec(), aligned=False, name="outlines")
    warps = 16 if points else max(1, min(16, power_of_two(k) // 32))
    plan.variant()
    if form.boxes_from_masks:
        plan.launch(f"{_KERNELS}:clear_windows", (1,), warps=warps, windows=windows, K=k, BLOCK=power_of_two(k))
        pixels = builder.Size("source_height") * builder.Size("source_width")
        plan.launch(
            f"{_KERNELS}:find_windows",
            (combine("min", ceil_div(pixels, 8 * _RUNS * _ROW_ALIGNMENT), 64), k),
            **geometry,
            count=count,
            boxes=boxes,
            windows=windows,
            THRESHOLD=form.settings.mask_threshold,
            ROW_ALIGNMENT=_ROW_ALIGNMENT,
            BLOCK=_RUNS,
        )
    plan.launch(
        f"{_KERNELS}:place_boxes",
        (1,),
        warps=warps,
        **geometry,
        count=count,
        boxes=boxes,
        placed=placed,
        windows=windows,
        offsets=offsets,
        outlines=outlines,
        K=k,
        ROW_ALIGNMENT=_ROW_ALIGNMENT,
        BLOCK=power_of_two(k),
        POINTS=max(1, min(64, 2048 // power_of_two(k))),
    )
    return plan.finish()


def paste_plan(form: Form) -> Plan:
    """One image's shapes and what `place_plan` made of them -> the crops of its first `count` masks."""
    plan, k = PlanBuilder("PasteMasks"), form.settings.max_detections
    geometry = _geometry(form, _shapes(plan, form))
    placed, windows = plan.input("float32", (k, 4), name="placed"), plan.input("int32", (k, 4), name="windows")
    offsets = plan.input("int64", (k + 1,), aligned=False, name="offsets")
    count, crop_bytes = builder.Size("count"), builder.Size("crop_bytes")
    crops = plan.output("uint8", (crop_bytes,), name="crops")
    plan.variant()
    runs = plan.tile(f"{_KERNELS}:paste_masks", BLOCK=(_RUNS, _RUNS // 2, _RUNS * 2))["BLOCK"]
    # Enough programs to fill a GPU, shared among the masks. Each loops until its mask is done.
    programs = combine("min", ceil_div(crop_bytes, runs * _ROW_ALIGNMENT), ceil_div(4096, combine("max", count, 1)))
    plan.launch(
        f"{_KERNELS}:paste_masks",
        (programs, count),
        **geometry,
        placed=placed,
        windows=windows,
        offsets=offsets,
        crops=crops,
        THRESHOLD=form.settings.mask_threshold,
        ROW_ALIGNMENT=_ROW_ALIGNMENT,
        BLOCK=runs,
    )
    return plan.finish()


def unpack(results: Arrays, count: int, packed: NDArray[np.uint8] | None) -> Placed:
    """One image's outputs of `place_plan`, which are copied, and of `paste_plan`, of which the crops are views."""
    boxes, windows, outlines = (
        results[name][:count].copy() if name in results else None for name in ("placed", "windows", "outlines")
    )
    assert boxes is not None
    if windows is None or packed is None:
        return Placed(boxes, points=outlines)
    crops, offsets = [], results["offsets"]
    for (x1, y1, x2, y2), start, end in zip(windows.tolist(), offsets[:-1], offsets[1:], strict=False):
        pitch = ceil_div(x2 - x1, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        crops.append(packed[start:end].view(np.bool_).reshape(y2 - y1, pitch)[:, : x2 - x1])
    return Placed(boxes, windows, crops, outlines)


def place_by_plans(
    run: Callable[..., Sequence[NDArray[Any]]], form: Form, outputs: Arrays, size: Size, source: Size
) -> Placed:
    """`Form.place` for one image's `outputs`, given `run(plan, inputs, **parameters)`, which returns a plan's own."""
    values, count, parameters = dict(outputs), int(outputs["count"][0]), paste_parameters(size, source)

    def step(plan: Plan, **more: int) -> None:
        results = run(plan, [values[slot.name] for slot in plan.inputs], **parameters, **more)
        values.update(zip((slot.name for slot in plan.outputs), results, strict=True))

    step(place_plan(form))
    if form.has_masks:
        step(paste_plan(form), count=count, crop_bytes=int(values["offsets"][-1]))
    return unpack(values, count, values.get("crops"))
