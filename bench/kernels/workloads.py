"""Each op at batch 1 and the shapes of a full-size model, on an 800 x 1344 canvas."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from bench import cases
from bench.cases import Case
from bench.kernels.work import Work, op_work, paste_work, resize_work
from deploycc.bundle.manifest import Resampler

Load = Literal["typical", "crowded", "empty"]
LOADS: tuple[Load, ...] = get_args(Load)


def _by(load: Load, typical: Any, crowded: Any, empty: Any) -> Any:
    return (typical, crowded, empty)[LOADS.index(load)]


def _canvas(toy: bool) -> tuple[int, int]:
    return (32, 64) if toy else (800, 1344)


def _gathered(count: int, objects: int) -> tuple[Tensor, Tensor]:
    """Boxes that gather round objects, as a detector's do, and the object of each."""
    random = torch.Generator().manual_seed(0)
    owners = torch.randint(objects, (count,), generator=random)
    boxes = cases.random_boxes(random, objects, (800, 1344))[owners]
    sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    return boxes + 0.1 * sides * torch.randn(count, 4, generator=random), owners


def _resize(resampler: Resampler, load: Load, toy: bool) -> Work:
    """A photo, a 4K frame and a thumbnail."""
    source = (5, 9) if toy else _by(load, (600, 1000), (2160, 3840), (60, 100))
    image = np.random.default_rng(0).integers(0, 256, (*source, 3), np.uint8)
    return resize_work(image, *(((3, 6), (4, 8)) if toy else ((799, 1333), (800, 1344))), resampler)


def _proposals(load: Load, toy: bool) -> Work:
    """In a crowd the best anchors are neighbours, so they suppress one another in long chains."""
    k, levels = (8, 1) if toy else (1000, 5)
    options: dict[str, Any] = {"pre_nms_top_k": k, "post_nms_top_k": k, "min_score": 0.5 * (load == "empty")}
    op, inputs = cases.proposals_case(0, canvas=_canvas(toy), levels=levels, batch=1, dtype=torch.float16, **options)
    for head in inputs[2:]:
        logits = head[:, :3].float()
        head[:, :3] = _by(load, logits, 6 * torch.nn.functional.avg_pool2d(logits, 9, 1, 4), -1 - logits.abs())
    return op_work(Case(op, inputs), candidates=0.02, matrix=0.56)


def _c4_proposals(load: Load, toy: bool) -> Work:
    """Detectron2's C4 and DC5 models have one level, with 15 anchors a cell."""
    tops = {"pre_nms_top_k": 8 if toy else 6000, "post_nms_top_k": 8 if toy else 1000}
    canvas, ratios = _canvas(toy), tuple(2 ** (at / 7 - 1) for at in range(15))
    options: dict[str, Any] = {"levels": 1, "ratios": ratios, "min_score": float(load == "empty"), **tops}
    op, inputs = cases.proposals_case(0, canvas=canvas, batch=1, dtype=torch.float16, **options)
    inputs[2] = inputs[2][..., ::4, ::4].contiguous()
    anchors = torch.tensor(op.model_dump()["cell_anchors"]) * _by(load, 4, 16, 4)
    return op_work(
        Case(type(op)(**op.model_dump() | {"cell_anchors": anchors.tolist()}), inputs), candidates=0.3, matrix=0.52
    )


def _roi_align(side: int, int8: bool, load: Load, toy: bool, **settings: Any) -> Work:
    """The box head's 1000 proposals, which it flattens, or the mask head's 100 slots."""
    rois = 3 if toy else 1000 if side == 7 else 100
    sizes: dict[str, Any] = {"rois": rois, "channels": 8 if toy else 256, "canvas": _canvas(toy), "size": (side, side)}
    op, inputs = cases.roi_align_case(0, batch=1, dtype=torch.float16, **sizes, **settings)
    op = op.model_copy(update={"level_areas": (0.0, 112.0**2, 224.0**2, 448.0**2)})
    real = _by(load, rois if side == 7 else -(-rois // 5), rois, 0)
    inputs[1] = torch.where(torch.arange(rois) < real, 0, -1).int()
    if load == "typical" and not toy:
        inputs[0] = _gathered(rois, 100)[0]
    case = cases.as_int8(Case(op, inputs), 0.04) if int8 else Case(op, inputs)
    return op_work(case, int(side == 7), features=_share_under(case))


def _c4_roi_align(load: Load, toy: bool) -> Work:
    rois, sizes = 3 if toy else 1000, {"channels": 8 if toy else 1024, "canvas": (2, 4) if toy else (200, 336)}
    settings: dict[str, Any] = {"size": (14, 14), "samples": 0, "aligned": True, **sizes}
    op, inputs = cases.roi_align_case(0, rois=rois, levels=1, batch=1, dtype=torch.float16, **settings)
    inputs[:2] = _gathered(rois, _by(load, 100, 1000, 1))[0], torch.full((rois,), _by(load, 0, 0, -1)).int()
    return op_work(Case(op.model_copy(update={"scales": (1 / 16,)}), inputs))


def _share_under(case: Case) -> float:
    """The share of a pyramid's pixels that real RoIs pool from: those under them, and a ring around."""
    (rois, image_index, *features), op = case.inputs, case.op.model_dump()
    under = [torch.zeros(feature.shape[2:], dtype=torch.bool) for feature in features]
    for box in rois[image_index == 0]:
        level = sum(bool((box[2:] - box[:2]).prod() >= area) for area in op["level_areas"][1:])
        x1, y1, x2, y2 = (box * op["scales"][level]).clamp(min=0).int().tolist()
        under[level][y1 : y2 + 2, x1 : x2 + 2] = True
    return sum(int(level.sum()) for level in under) / sum(level.numel() for level in under)


def _box_nms(load: Load, toy: bool) -> Work:
    """Typically a third of the RoIs lie on 20 objects of 4 classes. A crowd is 150 objects of one class."""
    rois, classes = (6, 3) if toy else (1000, 91)
    op, inputs = cases.box_nms_case(0, rois=rois, classes=classes, batch=1, sharpness=1, dtype=torch.float16)
    inputs[2][0], owners = _gathered(rois, _by(load, 20, 150, 1))
    labels = 1 + owners % min(_by(load, 4, 1, 1), classes - 1)
    labels[_by(load, rois // 3, rois, 0) :] = 0
    inputs[0][0, torch.arange(rois), labels] += torch.where(labels > 0, 5, 12)
    share = float((inputs[0].float().softmax(2)[..., 1:] > 0.05).float().mean())
    return op_work(Case(op, inputs), deltas=share, boxes=share)


def _onnx_nms(load: Load, toy: bool) -> Work:
    """A one-stage detector's 8400 boxes, about 400 or 4000 of them above the threshold."""
    rows, classes = (9, 2) if toy else (8400, 80)
    op, inputs = cases.onnx_nms_case(0, rows=rows, classes=classes, batch=1)
    inputs[0][0], owners = _gathered(rows, _by(load, 20, 150, 1))
    chosen = owners % _by(load, 4, 1, 1) == torch.arange(classes)[:, None]
    chosen[:, _by(load, 400, 4000, 0) :] = False
    inputs[1] = inputs[1].abs() * chosen
    return op_work(Case(op, inputs), keys=(share := float(chosen.float().mean())), order=share)


def _keypoints(load: Load, toy: bool) -> Work:
    sizes = {"rows": 3, "joints": 2, "side": 6} if toy else {"rows": 100, "joints": 17, "side": 56}
    op, inputs = cases.keypoints_case(0, canvas=_canvas(toy), dtype=torch.float16, **sizes)
    share = _by(load, 0.2, 1, 0)
    inputs[2] = torch.where(torch.arange(sizes["rows"]) < share * sizes["rows"], 0, -1).int()
    return op_work(Case(op, inputs), heatmaps=share)


def _top_k(load: Load, toy: bool) -> Work:
    """FCOS's (location, class) pairs. In a crowd nearly all are tied, and an empty image has one score throughout."""
    lengths = (30, 5) if toy else tuple(80 * cells for cells in (16800, 4200, 1050, 273, 77))
    op, inputs = cases.top_k_case(0, lengths=lengths, k=8 if toy else 1000, batch=1, distinct=_by(load, 0, 3, 0))
    return op_work(Case(op, [level * (load != "empty") for level in inputs]), candidates=0.005)


def _class_nms(load: Load, toy: bool) -> Work:
    """FCOS's 5 x 1000 rows, each with one class."""
    rows, classes = (9, 2) if toy else (5000, 80)
    op, (_, scores) = cases.class_nms_case(0, rows=rows, classes=classes, share=1, batch=1, iou_threshold=0.6)
    boxes, owners = _gathered(rows, _by(load, 20, 150, 1))
    chosen = owners[:, None] % _by(load, 4, 1, 1) == torch.arange(classes)
    chosen[_by(load, rows // 3, rows, 0) :] = False
    return op_work(Case(op, [boxes[None], scores * chosen]))


def _mask_nms(kind: str, load: Load, toy: bool) -> Work:
    """SOLO's 3872 cells, about 300 or 2000 of them candidates. Or 500 ready masks, of 10 classes or of one."""
    grids = (2,) if toy else (20, 10) if kind == "given" else (40, 36, 24, 16, 12)
    options: dict[str, Any] = {"classes": 2, "size": (8, 8), "channels": 8, "pre_nms_top_k": 4, "max_detections": 3}
    if not toy:
        options = {"classes": 10 if kind == "given" else 80, "size": (200, 336), "channels": 256}
    share = 1 if kind == "given" or toy else _by(load, 0.001, 0.01, 0)
    dtype = torch.float32 if kind == "given" else torch.float16
    op, inputs = cases.mask_nms_case(0, kind, grids=grids, share=share, batch=1, dtype=dtype, **options)
    if toy and kind in ("dynamic", "levels"):
        inputs[1].abs_()  # With so few channels, most random kernels make no mask.
    if share == 1:
        scores = inputs[0] * (torch.arange(options["classes"]) < _by(load, 10, 1, 0))
        inputs[0] = torch.where((scores > 0) & (scores == scores.amax(2, keepdim=True)), 0.2 + 0.8 * scores, 0)
    wanted = float((inputs[0] > 0.1).any(2).float().mean())
    return op_work(Case(op, inputs), bits=wanted, weights=wanted, maps=float(wanted > 0), candidates=0.01)


def _panoptic(load: Load, toy: bool) -> Work:
    """MaX-DeepLab at 641 x 641, with about 20 of its 128 slots accepted, or most, or none."""
    op, inputs = cases.panoptic_case(0, slots=4 if toy else 128, side=3 if toy else 161, batch=1, dtype=torch.float16)
    inputs[0][:, _by(load, 35, 128, 0) :, -1] = 100
    return op_work(Case(op, inputs))


def _paste(name: str, load: Load, toy: bool) -> Work:
    size, source, k = ((20, 30), (25, 40), 3) if toy else ((750, 1333), (1080, 1920), 100)
    return paste_work(*cases.form_case(0, name, k=k, count=_by(load, -(-k // 5), k, 0), size=size), size, source)


# Each takes a load, and whether to use toy sizes. Where several share a tuning, a sweep times the first.
WORKLOADS: dict[str, Callable[[Load, bool], Work]] = {
    "proposals": _proposals,
    "box_roi_align": partial(_roi_align, 7, False),
    "box_roi_align_int8": partial(_roi_align, 7, True),
    "box_nms": _box_nms,
    "mask_roi_align": partial(_roi_align, 14, False),
    "mask_roi_align_int8": partial(_roi_align, 14, True),
    "adaptive_roi_align": partial(_roi_align, 7, False, samples=0, aligned=True),
    "roi_pool": partial(_roi_align, 7, False, mode="pool"),
    "c4_proposals": _c4_proposals,
    "c4_roi_align": _c4_roi_align,
    "keypoints": _keypoints,
    "onnx_nms": _onnx_nms,
    **{f"mask_nms_{kind}": partial(_mask_nms, kind) for kind in ("given", "dynamic", "product", "levels")},
    "top_k": _top_k,
    "class_nms": _class_nms,
    "panoptic_merge": _panoptic,
    **{f"resize_{name}": partial(_resize, name) for name in get_args(Resampler)},
    **{f"paste_{name}": partial(_paste, name) for name in cases.FORMS if name != "boxes"},
}
