"""Read COCO annotations of boxes, masks and keypoints."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pycocotools import mask as coco_mask
from pydantic import BaseModel, Field, NonNegativeInt

from deploycc.errors import InputError
from deploycc.evaluate.coco_file import CocoCategory, CocoImage, Id, pair_categories, pair_images, read_coco
from deploycc.files import StrPath

_Coordinate = Annotated[float, Field(ge=-1e6, le=1e6)]  # pycocotools allocates by an outline's length.


class _Rle(BaseModel):
    size: tuple[int, int]
    counts: str | list[NonNegativeInt]


class _Annotation(BaseModel):
    image_id: Id
    category_id: Id
    bbox: list[_Coordinate] | None = None
    segmentation: _Rle | list[list[_Coordinate]] | list[_Coordinate] | None = None
    area: float | None = Field(None, allow_inf_nan=False)
    iscrowd: bool | None = False
    keypoints: list[_Coordinate] | None = None


class _File(BaseModel):
    images: list[CocoImage]
    categories: list[CocoCategory]
    annotations: list[_Annotation]


@dataclass(frozen=True)
class Truth:
    """One image and its objects: COCO records whose `category_id` is the model's label."""

    path: Path
    size: tuple[int, int]
    objects: list[dict[str, Any]]
    sigmas: tuple[float, ...] = ()


def read_annotations(
    path: StrPath, files: dict[str, Path], classes: Sequence[str], first_label: int = 1, *, partial: bool = False
) -> list[Truth]:
    """Every annotated image must be among `files`, unless `partial` allows leaving it out."""
    content = read_coco(path, _File, "COCO")
    used = {item.category_id for item in content.annotations}
    labels, items = pair_categories(content.categories, used, classes, first_label), defaultdict(list)
    sigmas = {category.sigmas for category in content.categories if category.sigmas and category.id in used}
    if len(sigmas) > 1:
        raise InputError(f"The categories of {path} have different `sigmas`. Give them all the same.")
    for item in content.annotations:
        items[item.image_id].append(item)
    truths = []
    for image, file, size in pair_images(path, content.images, [*items], files, partial):
        try:
            objects = [_record(item, labels[item.category_id], size) for item in items[image.id]]
        except ValueError as error:
            raise InputError(f"In {path}, an object of {image.file_name} {error}. Correct or remove it.") from None
        truths.append(Truth(file, size, objects, max(sigmas, default=())))
    return truths


def _shape(item: _Annotation, size: tuple[int, int]) -> Any:
    """An RLE or a list of polygons, which may be empty. pycocotools would misread what is refused here."""
    shape: Any = item.segmentation or []
    if isinstance(shape, _Rle):
        if shape.size != size:
            raise ValueError("has a mask of {1} x {0} in an image of {3} x {2}".format(*shape.size, *size))
        if isinstance(shape.counts, list) and sum(shape.counts) != size[0] * size[1]:
            raise ValueError("has run lengths that do not add up to the image's pixels")
        return shape.model_dump()
    polygons = [shape] if shape and not isinstance(shape[0], list) else shape
    if any(len(polygon) % 2 for polygon in polygons):
        raise ValueError("has a polygon with an odd number of coordinates")
    return [polygon for polygon in polygons if len(polygon) >= 6]  # One of two points would be taken for a box.


def _record(item: _Annotation, label: int, size: tuple[int, int]) -> dict[str, Any]:
    shape, box, area = _shape(item, size), item.bbox, item.area
    if shape and not (box and area):
        if isinstance(shape, list):
            mask = coco_mask.merge(coco_mask.frPyObjects(shape, *size))
        else:
            mask = shape if isinstance(shape["counts"], str) else coco_mask.frPyObjects(shape, *size)
        box, area = box or coco_mask.toBbox(mask).tolist(), area or float(coco_mask.area(mask))
    if not box or len(box) != 4:
        raise ValueError("has no `bbox` of four numbers")
    x, y, width, height = box
    box = [x + min(width, 0), y + min(height, 0), abs(width), abs(height)]  # It may be drawn from any corner.
    record = {"category_id": label, "bbox": box, "iscrowd": int(bool(item.iscrowd)), "segmentation": shape}
    record["area"] = abs(area or width * height)
    if item.keypoints:
        record |= {"keypoints": item.keypoints, "num_keypoints": sum(seen > 0 for seen in item.keypoints[2::3])}
    return record
