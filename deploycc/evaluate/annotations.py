"""Read COCO annotations, and line their images and categories up with the files and the model's labels."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import BaseModel, ValidationError

from deploycc.errors import InputError, invalid_fields
from deploycc.files import StrPath, read_text


class CocoImage(BaseModel):
    id: int | str
    file_name: str
    width: int
    height: int


class CocoCategory(BaseModel):
    id: int | str
    name: str


class _Rle(BaseModel):
    size: tuple[int, int]
    counts: str | list[int]


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    segmentation: _Rle | list[list[float]] | None = None
    area: float | None = None
    iscrowd: bool = False
    keypoints: list[float] | None = None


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


def read_annotations(
    path: StrPath, files: dict[str, Path], classes: Sequence[str], first_label: int = 1, *, partial: bool = False
) -> list[Truth]:
    """Every annotated image must be among `files`, unless `partial` allows leaving it out."""
    try:
        content = _File.model_validate_json(read_text(path, "annotations file"))
    except ValidationError as error:
        raise InputError(f"{path} is not a COCO annotations file ({invalid_fields(error)}). Give one.") from None
    used = {item.category_id for item in content.annotations}
    labels, objects = pair_categories(content.categories, used, classes, first_label), defaultdict(list)
    for item in content.annotations:
        objects[item.image_id].append(_record(item, labels[item.category_id]))
    pairs = pair_images(path, content.images, [*objects], files, partial)
    return [Truth(file, (image.height, image.width), objects[image.id]) for image, file in pairs]


def pair_images(
    path: StrPath, images: Sequence[CocoImage], used_ids: Iterable[int | str], files: dict[str, Path], partial: bool
) -> list[tuple[CocoImage, Path]]:
    """The file of each image that the annotations at `path` list."""
    uses = Counter(image.id for image in images)
    if wrong := [key for key in (*used_ids, *uses) if uses[key] != 1]:
        raise InputError(f"{path} lists the image id {wrong[0]!r} {uses[wrong[0]]} times. List each image once.")
    by_name = defaultdict(list)
    for file in files.values():
        by_name[file.name].append(file)
    pairs = []
    for image in images:
        name = PurePosixPath(image.file_name.replace("\\", "/"))
        found = [files[str(name)]] if str(name) in files else by_name[name.name]
        if len(found) > 1 or not (found or partial):
            problem = "fits several of the images" if found else "is not among the images"
            raise InputError(
                f"{image.file_name}, which {path} annotates, {problem}. Give the folder that it is relative to."
            )
        pairs += [(image, file) for file in found]
    if not pairs:
        raise InputError(f"{path} annotates none of the images. Give the folder that it describes.")
    return pairs


def _record(item: _Annotation, label: int) -> dict[str, Any]:
    shape: Any = item.segmentation
    # A polygon needs three points. The evaluator would take one of two points for a box, or fail.
    shape = shape.model_dump() if isinstance(shape, _Rle) else [polygon for polygon in shape or () if len(polygon) >= 6]
    record = {"category_id": label, "bbox": [*item.bbox], "iscrowd": int(item.iscrowd), "segmentation": shape}
    record["area"] = item.bbox[2] * item.bbox[3] if item.area is None else item.area
    if item.keypoints is not None:
        record |= {"keypoints": item.keypoints, "num_keypoints": sum(seen > 0 for seen in item.keypoints[2::3])}
    return record


def pair_categories(
    listed: Sequence[CocoCategory], used_ids: Collection[int | str], classes: Sequence[str], first_label: int = 1
) -> dict[int | str, int]:
    """The model's label for each category that is in use."""

    def plain(name: str) -> str:
        return " ".join(name.replace("_", " ").casefold().split())

    used, named = set(used_ids), [*enumerate(classes)][first_label:]
    categories = [category for category in listed if category.id in used]
    if len(categories) != len(used) or used != {category.id for category in categories}:
        raise InputError("The annotations use a category id that is not listed exactly once. List each category once.")
    if all(name == f"class {label}" for label, name in named):  # The bundle has no names.
        if len(named) == len(categories) == 1:
            return {categories[0].id: first_label}
        for start in (first_label, 1):  # Frameworks that count labels from 0 give the category with id 1 that label.
            if set(range(start, start + len(named))) in (used, {category.id for category in listed}):
                return {category.id: int(category.id) - start + first_label for category in categories}
        raise InputError(
            f"The bundle has no class names, and the annotations' category ids are not its labels {first_label} to "
            f"{len(classes) - 1}, so they cannot be paired. Export again with --labels."
        )
    labels: dict[int | str, int] = {}
    for category in categories:
        fitting = [label for label, name in named if plain(name) == plain(category.name)]
        if len(fitting) != 1 or fitting[0] in labels.values():
            problem = (
                "is ambiguous: two classes or categories have that name" if fitting else "is not a class of the model"
            )
            raise InputError(f"The category {category.name!r} {problem}. Rename it, or export again with --labels.")
        labels[category.id] = fitting[0]
    return labels
