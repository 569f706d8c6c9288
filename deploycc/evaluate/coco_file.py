"""What COCO's instance and panoptic files share, and how their images and categories pair with files and labels."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, NamedTuple, TypeVar
from urllib.parse import unquote

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, ValidationError

from deploycc.data.images import upright_size
from deploycc.errors import InputError, invalid_fields
from deploycc.files import MIB, StrPath, read_text

M = TypeVar("M", bound=BaseModel)

_MAX_BYTES = 2048 * MIB  # LVIS's training set has half of this.
# An id may be written as 1 in one list and as "1" in another.
Id = Annotated[int | str, Field(union_mode="left_to_right")]


class CocoImage(BaseModel):
    id: Id
    file_name: str
    width: NonNegativeInt | None = None  # A tool that could not open the image leaves these empty.
    height: NonNegativeInt | None = None


class CocoCategory(BaseModel):
    id: Id
    name: str = Field(coerce_numbers_to_str=True)
    sigmas: tuple[PositiveFloat, ...] = ()  # Of each keypoint, for OKS.


class Pair(NamedTuple):
    image: CocoImage
    file: Path
    size: tuple[int, int]  # Height and width, as annotated.


def read_coco(path: StrPath, layout: type[M], kind: str) -> M:
    try:
        return layout.model_validate_json(read_text(path, "annotations file", _MAX_BYTES))
    except ValidationError as error:
        raise InputError(f"{path} is not a {kind} annotations file ({invalid_fields(error)}). Give one.") from None


def _parts(name: str) -> tuple[str, ...]:
    """From the last. macOS writes an accent in a file name as a character of its own."""
    return PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/")).parts[::-1]


def pair_images(
    path: StrPath, images: Sequence[CocoImage], used_ids: Iterable[int | str], files: dict[str, Path], partial: bool
) -> list[Pair]:
    """The file of each image that the annotations at `path` list.

    Tools write the paths of their own machines, so a name means the file whose path ends most like it.
    """
    uses = Counter(image.id for image in images)
    if wrong := [key for key in (*used_ids, *uses) if uses[key] != 1]:
        raise InputError(f"{path} lists the image id {wrong[0]!r} {uses[wrong[0]]} times. List each image once.")
    exact, by_ending = {_parts(name): file for name, file in files.items()}, defaultdict(list)
    for file in files.values():
        parts = _parts(str(file.absolute()))
        for length in range(1, len(parts) + 1):
            by_ending[parts[:length]].append(file)

    def refuse(image: CocoImage, problem: str) -> InputError:
        return InputError(
            f"{image.file_name}, which {path} annotates, {problem}. Give the folder that it is relative to."
        )

    claims: dict[Path, list[tuple[int, int]]] = defaultdict(list)  # How many parts agree, and the image's position.
    for at, image in enumerate(images):
        spellings = _parts(image.file_name), _parts(unquote(image.file_name))  # Label Studio writes URLs.
        ending = next((p[:n] for p in spellings for n in range(len(p), 0, -1) if p[:n] in by_ending), ())
        found = [exact[ending]] if ending in exact and ending in spellings else by_ending.get(ending, [])
        if len(found) > 1:
            raise refuse(image, "fits several of the images")
        for file in found:
            claims[file].append((len(ending), at))
    chosen: dict[int, Path] = {}
    for file, rivals in claims.items():
        (agreeing, at), *others = sorted(rivals, reverse=True)
        if others and others[0][0] == agreeing:
            raise refuse(images[at], f"is listed twice or has a namesake, and both would be {file}")
        chosen[at] = file
    if not partial and (absent := next((image for at, image in enumerate(images) if at not in chosen), None)):
        raise refuse(absent, "is not among the images")
    if not chosen:
        raise InputError(f"{path} annotates none of the images. Give the folder that it describes.")
    return [Pair(images[at], file, _size(images[at], file)) for at, file in sorted(chosen.items())]


def _size(image: CocoImage, file: Path) -> tuple[int, int]:
    return (image.height, image.width) if image.height and image.width else upright_size(file)


def pair_categories(
    listed: Sequence[CocoCategory], used_ids: Collection[int | str], classes: Sequence[str], first_label: int = 1
) -> dict[int | str, int]:
    """The model's label for each category that is in use."""

    def plain(name: str) -> str:
        return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())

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
