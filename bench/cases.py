"""Seeded inputs for each op, shared by the GPU suite and the property tests."""

import math
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from deploycc.bundle import manifest
from deploycc.bundle.manifest import Postprocess
from deploycc.forms import form_of
from deploycc.forms.base import Form
from deploycc.ops import BoxNms, ClassNms, LevelTopK, MaskNms, PanopticMerge, PluginOp, Proposals, PyramidRoiAlign
from deploycc.ops.keypoints import Keypoints
from deploycc.ops.mask_makers import DynamicMasks, GivenMasks, MaskMaker, ProductMasks
from deploycc.ops.mask_nms import MaskSelection
from deploycc.ops.onnx_nms import OnnxNms

FORMS = (*get_args(manifest.Form), "sampled_masks")  # The names that `form_case` takes.


class Case(NamedTuple):
    op: PluginOp
    inputs: list[Tensor]


def _image_sizes(random: torch.Generator, batch: int, canvas: tuple[int, int]) -> Tensor:
    return (torch.tensor(canvas) - torch.randint(0, 16, (batch, 2), generator=random)).int()


def random_boxes(random: torch.Generator, count: int, canvas: tuple[int, int]) -> Tensor:
    """Sides are spread evenly in log scale, up to the canvas's, so that every pyramid level gets some."""
    extent = torch.tensor(canvas[::-1]).float()
    centres = torch.rand(count, 2, generator=random) * extent
    sides = extent * 2 ** (-5 * torch.rand(count, 1, generator=random) - torch.rand(count, 2, generator=random))
    return torch.cat([centres - sides / 2, centres + sides / 2], 1)


def roi_align_case(
    seed: int,
    *,
    rois: int,
    channels: int,
    canvas: tuple[int, int],
    levels: int = 4,
    batch: int = 2,
    dtype: torch.dtype = torch.float32,
    **settings: Any,
) -> Case:
    """Some boxes hang over the edge, and some rows are padding."""
    random = torch.Generator().manual_seed(seed)
    strides = [4 << level for level in range(levels)]
    areas = [0.0, *((min(canvas) / 2**level) ** 2 for level in range(levels - 1, 0, -1))]
    op = PyramidRoiAlign(scales=tuple(1 / stride for stride in strides), level_areas=tuple(areas), **settings)
    features = [torch.randn(batch, channels, *(-(-side // s) for side in canvas), generator=random) for s in strides]
    image_index = torch.randint(0, batch, (rois,), generator=random).int()
    image_index[3::4] = -1
    return Case(op, [random_boxes(random, rois, canvas), image_index, *(feature.to(dtype) for feature in features)])


def as_int8(case: Case, output_step: float | None = 0.02) -> Case:
    """A RoIAlign case with quantized features. The default step clips the largest results."""
    rois, image_index, *features = case.inputs
    steps = tuple(0.03 + 0.004 * level for level in range(len(features)))
    integers = [
        (feature / step).round().clamp(-128, 127).to(torch.int8) for feature, step in zip(features, steps, strict=True)
    ]
    return Case(
        case.op.model_copy(update={"input_steps": steps, "output_step": output_step}), [rois, image_index, *integers]
    )


def proposals_case(
    seed: int,
    *,
    canvas: tuple[int, int],
    levels: int = 5,
    ratios: tuple[float, ...] = (0.5, 1, 2),
    batch: int = 2,
    dtype: torch.dtype = torch.float32,
    distinct_logits: int = 0,
    **settings: Any,
) -> Case:
    """With `distinct_logits`, nearly every choice is a tie."""
    random = torch.Generator().manual_seed(seed)
    shapes = [((16 << level) / ratio**0.5, (16 << level) * ratio**0.5) for level in range(levels) for ratio in ratios]
    anchors = torch.tensor([(-w, -h, w, h) for w, h in shapes]).round().view(levels, -1, 4)
    heads = []
    for level in range(levels):
        size = [-(-side // (4 << level)) for side in canvas]
        logits = torch.randn(batch, len(ratios), *size, generator=random) * 3
        if distinct_logits:
            logits = torch.randint(0, distinct_logits, logits.shape, generator=random) - 1.0
        heads.append(torch.cat([logits, torch.randn(batch, 4 * len(ratios), *size, generator=random) * 0.3], 1))
    op = Proposals(cell_anchors=anchors.tolist(), **{"iou_threshold": 0.7, **settings})
    sizes = _image_sizes(random, batch, canvas)
    return Case(op, [torch.zeros(batch, 3, *canvas), sizes, *(head.to(dtype) for head in heads)])


def box_nms_case(
    seed: int,
    *,
    rois: int,
    classes: int,
    canvas: tuple[int, int] = (800, 1344),
    batch: int = 2,
    dtype: torch.dtype = torch.float32,
    sharpness: float = 2,
    **settings: Any,
) -> Case:
    """The first image has every RoI, and the others have some padding."""
    random = torch.Generator().manual_seed(seed)
    op = BoxNms(
        **{
            "score_threshold": 0.05,
            "iou_threshold": 0.5,
            "max_detections": 100,
            "shift_up_to": 1000,
            **settings,
        }
    )
    logits = torch.randn(batch, rois, classes, generator=random) * sharpness
    deltas = torch.randn(batch, rois, 4 * classes, generator=random)
    boxes = random_boxes(random, batch * rois, canvas).view(batch, rois, 4)
    counts = torch.randint(0, rois + 1, (batch, 1), generator=random).int()
    counts[0] = rois
    return Case(op, [logits.to(dtype), deltas.to(dtype), boxes, counts, _image_sizes(random, batch, canvas)])


def keypoints_case(
    seed: int, *, rows: int, joints: int, side: int, canvas: tuple[int, int], dtype: torch.dtype = torch.float32
) -> Case:
    """The first box is under a pixel wide, and some rows are padding."""
    random = torch.Generator().manual_seed(seed)
    boxes, image_index = random_boxes(random, rows, canvas), torch.zeros(rows, dtype=torch.int32)
    boxes[0, 2], image_index[3::4] = boxes[0, 0] + 0.25, -1
    return Case(Keypoints(), [torch.randn(rows, joints, side, side, generator=random).to(dtype), boxes, image_index])


def top_k_case(seed: int, *, lengths: tuple[int, ...], k: int, batch: int = 2, distinct: int = 0) -> Case:
    """With `distinct` values, nearly every choice is a tie."""
    random = torch.Generator().manual_seed(seed)
    levels = [torch.randn(batch, length, generator=random) for length in lengths]
    return Case(LevelTopK(k=k), [(level * distinct / 4).round() if distinct else level for level in levels])


def class_nms_case(seed: int, *, rows: int, classes: int, share: float = 0.3, batch: int = 2, **settings: Any) -> Case:
    """`share` of the pairs are candidates."""
    random = torch.Generator().manual_seed(seed)
    boxes = random_boxes(random, batch * rows, (800, 1344)).view(batch, rows, 4)
    scores = (torch.rand(batch, rows, classes, generator=random) - 1 + share).relu()
    return Case(ClassNms(**{"iou_threshold": 0.3, "max_detections": 100, **settings}), [boxes, scores])


def onnx_nms_case(seed: int, *, rows: int, classes: int, batch: int = 2, cap: int = 100, centers: bool = False) -> Case:
    """Scores tie, half are under the threshold, and some corners are flipped."""
    random = torch.Generator().manual_seed(seed)
    boxes = random_boxes(random, batch * rows, (640, 640))
    if centers:
        boxes = torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], 1)
    else:
        boxes[::3] = boxes[::3].roll(2, 1)
    scores = torch.randint(-500, 500, (batch, classes, rows), generator=random) / 500
    settings = [torch.tensor([rows]).int(), torch.tensor([cap]), torch.tensor([0.5]), torch.tensor([0.0])]
    return Case(OnnxNms(centers=centers, limit=cap), [boxes.reshape(batch, rows, 4), scores, *settings])


def _blobs(random: torch.Generator, batch: int, count: int, size: tuple[int, int]) -> Tensor:
    """[batch, count, *size] logits that are positive in an ellipse. As in a real image, they gather round objects."""
    objects = torch.rand(batch, max(2, count // 12), 4, generator=random)
    chosen = objects[:, torch.randint(objects.shape[1], (count,), generator=random)]
    y, x, tall, wide = (chosen + 0.04 * torch.randn(batch, count, 4, generator=random))[..., None, None].unbind(2)
    rows, columns = torch.linspace(0, 1, size[0])[:, None], torch.linspace(0, 1, size[1])
    return 4 * (1 - ((rows - y) / (0.1 + 0.3 * tall.abs())) ** 2 - ((columns - x) / (0.1 + 0.3 * wide.abs())) ** 2)


def mask_nms_case(
    seed: int,
    kind: str,
    *,
    grids: tuple[int, ...],
    size: tuple[int, int],
    classes: int,
    share: float = 0.1,
    channels: int = 20,
    batch: int = 2,
    dtype: torch.dtype = torch.float32,
    **selection: Any,
) -> Case:
    """`kind` is given, product, dynamic, or levels: SOLO's fixed kernels on maps of several sizes."""
    random, cells = torch.Generator().manual_seed(seed), tuple(grid * grid for grid in grids)
    scores = torch.rand(batch, sum(cells), classes, generator=random)
    scores = torch.where(torch.rand(scores.shape, generator=random) < share, scores, 0)
    maker: MaskMaker
    if kind == "given":
        maker, inputs = GivenMasks(), [_blobs(random, batch, sum(cells), size).sigmoid()]
    elif kind == "product":
        maker, inputs = (
            ProductMasks(grids=grids),
            [(_blobs(random, batch, sum(grids), size) + 6).sigmoid() for _ in "yx"],
        )
    else:
        levels = kind == "levels"
        maker = DynamicMasks(groups=cells if levels else (sum(cells),), biased=levels)
        sizes = [[-(-side >> max(at - 1, 0)) for side in size] for at in range(len(maker.groups))]
        # Coarse values, whose sums are exact in any order, so that no pixel's side of the threshold is left to chance.
        features = [(_blobs(random, batch, channels, (h, w)).relu() * 8).round() / 8 for h, w in sizes]
        kernels = (torch.randn(1 if levels else batch, sum(cells), channels, generator=random) * 8 - 4).round() / 8
        inputs = [kernels, *features]
    biases = [-torch.rand(sum(cells), generator=random)] * (kind == "levels")
    op = MaskNms(
        maker=maker,
        selection=MaskSelection(**selection),
        min_areas=tuple(zip(cells, range(3, 99, 5), strict=False)),
        stride=4,
        side_multiple=math.gcd(*size),
    )
    return Case(op, [scores, *(tensor.to(dtype) for tensor in inputs), *biases])


def panoptic_case(seed: int, *, slots: int, side: int, batch: int = 2, dtype: torch.dtype = torch.float32) -> Case:
    """Coarse mask logits, whose upsampling is exact in any order."""
    random = torch.Generator().manual_seed(seed)
    op = PanopticMerge(things=2, stride=4, class_threshold=0.7, pixel_threshold=0.4, thing_area=4, stuff_area=16)
    masks = (_blobs(random, batch, slots, (side, side)).clamp(min=-32) * 16).round().permute(0, 2, 3, 1) / 8
    return Case(op, [(4 * torch.randn(batch, slots, 5, generator=random)).to(dtype), masks.contiguous().to(dtype)])


def form_case(seed: int, name: str, *, k: int, count: int, size: tuple[int, int]) -> tuple[Form, dict[str, Any]]:
    """A form, and one image's outputs for it."""
    random, canvas = torch.Generator().manual_seed(seed), (-(-size[0] // 32) * 32, -(-size[1] // 32) * 32)
    extents: dict[str, dict[str, Any]] = {
        "box_masks": {"mask_size": 28},
        "sampled_masks": {"form": "box_masks", "mask_size": 28, "pasting": "sample"},
        "keypoints": {"keypoints": 17},
        "map_masks": {"mask_stride": 4},
        "polygons": {"rays": 7 if k < 9 else 36},
    }
    form = form_of(Postprocess(score_threshold=0, max_detections=k, **{"form": name} | extents.get(name, {})))
    boxes, shapes = random_boxes(random, k, size), torch.rand(form.spec(canvas).shape, generator=random)
    if name == "polygons":
        shapes = (boxes[:, None, :2] + shapes * (boxes[:, None, 2:] - boxes[:, None, :2])).clamp(min=0)
        shapes = shapes.minimum(torch.tensor(size[::-1]) - 1)
    elif form.boxes_from_masks:
        logits = _blobs(random, 1, k, form.spec(canvas).shape[-2:])[0]
        shapes = logits.sigmoid() if name == "map_masks" else ((logits.argmax(0) + 1) * (logits.amax(0) > 0)).int()
        boxes = torch.tensor([[0.0, 0, canvas[1], canvas[0]]]).repeat(k, 1)
    outputs = {form.output or "boxes": shapes, "count": torch.tensor([count]).int(), "boxes": boxes}
    return form, {key: value.numpy() for key, value in outputs.items()}


def assert_same(actual: list[Tensor], expected: list[Tensor]) -> None:
    """Integers exactly; floats to their rounding. Coordinates reach a thousand, and features about one."""
    for got, wanted in zip(actual, expected, strict=True):
        if wanted.dtype == torch.int8:  # A value halfway between two steps may round either way.
            assert (got.cpu() != wanted).sum() <= 1 + 1e-3 * wanted.numel()
        rtol, atol = {torch.int8: (0, 1), torch.float16: (1e-3, 1e-3), torch.float32: (1e-5, 2e-4)}.get(
            wanted.dtype, (0, 0)
        )
        torch.testing.assert_close(got.cpu(), wanted, rtol=rtol, atol=atol)
