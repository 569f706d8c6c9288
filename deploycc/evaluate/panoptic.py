"""Read COCO panoptic annotations: a JSON file, and a PNG of segment ids for each image."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field

from deploycc.data.images import open_picture
from deploycc.errors import InputError, first_line
from deploycc.evaluate.coco_file import CocoCategory, CocoImage, Id, pair_categories, pair_images, read_coco
from deploycc.evaluate.panoptic_quality import Segmentation
from deploycc.files import StrPath
from deploycc.runtime.panoptic import ids_of, png_folder


class _Segment(BaseModel):
    id: int = Field(ge=1, lt=1 << 24)
    category_id: Id
    iscrowd: bool = False


class _Annotation(BaseModel):
    image_id: Id
    file_name: str
    segments_info: list[_Segment]


class _File(BaseModel):
    images: list[CocoImage]
    categories: list[CocoCategory]
    annotations: list[_Annotation]


@dataclass(frozen=True)
class PanopticTruth:
    """One image and its segments, whose PNG is read only on request."""

    path: Path
    size: tuple[int, int]
    png: Path
    ids: tuple[int, ...]  # Of each row in the PNG.
    labels: tuple[int, ...]  # The model's.
    crowds: tuple[int, ...]  # Rows.

    def read(self) -> Segmentation:
        try:
            with open_picture(self.png) as picture:
                if picture.size[::-1] != self.size:
                    raise InputError(
                        f"{self.png} is {picture.width} x {picture.height}, but its image is listed as "
                        f"{self.size[1]} x {self.size[0]}. Give the PNGs that belong to the annotations."
                    )
                ids = ids_of(np.asarray(picture.convert("RGB")))
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(f"{self.png} cannot be read as an image: {first_line(error)}. Replace it.") from None
        known = np.array([0, *self.ids], np.uint32)
        order = known.argsort()
        segments = order[np.searchsorted(known[order], ids).clip(max=len(self.ids))]
        if (unlisted := known[segments] != ids).any():
            raise InputError(
                f"{self.png} has the segment {ids[unlisted][0]}, which its annotation does not list. "
                "List it, or paint it black for void."
            )
        if len(absent := known[1:][np.bincount(segments.ravel(), minlength=len(known))[1:] == 0]):
            raise InputError(f"{self.png} has no pixel of the segment {absent[0]}. Remove that from its annotation.")
        return Segmentation(segments, np.array(self.labels, np.int64), self.crowds)


def read_panoptic(
    path: StrPath, files: dict[str, Path], classes: Sequence[str], *, partial: bool = False
) -> list[PanopticTruth]:
    """`classes` is by label, from void. Every annotated image must be among `files`, unless `partial` is set."""
    content = read_coco(path, _File, "COCO panoptic")
    annotations = {item.image_id: item for item in content.annotations}
    pairs = pair_images(path, content.images, annotations, files, partial)
    uses = Counter(item.image_id for item in content.annotations)
    for image, _, _ in pairs:
        if uses[image.id] != 1:
            raise InputError(f"{path} has {uses[image.id]} annotations of {image.file_name}. Give each image one.")
    used = {segment.category_id for item in content.annotations for segment in item.segments_info}
    labels = pair_categories(content.categories, used, classes)
    folder = _find_pngs(Path(path), {annotations[image.id].file_name: file for image, file, _ in pairs})

    truths = []
    for image, file, size in pairs:
        item = annotations[image.id]
        ids = tuple(segment.id for segment in item.segments_info)
        if len(set(ids)) < len(ids):
            raise InputError(f"{path} gives two segments of {image.file_name} the same id. Give each its own.")
        truths.append(
            PanopticTruth(
                path=file,
                size=size,
                png=folder / item.file_name,
                ids=ids,
                labels=tuple(labels[segment.category_id] for segment in item.segments_info),
                crowds=tuple(row for row, segment in enumerate(item.segments_info) if segment.iscrowd),
            )
        )
    return truths


def _find_pngs(path: Path, images: dict[str, Path]) -> Path:
    """The folder with these PNGs, given each one's image, which may be a PNG of the same name itself."""

    def missing(folder: Path) -> str | None:
        absent = (name for name, image in images.items() if not (png := folder / name).is_file() or png.samefile(image))
        return next(absent, None)

    usual = png_folder(path)
    for folder in (usual, path.with_name("segments")):
        if not missing(folder):
            return folder
    others = [folder for folder in sorted(path.parent.iterdir()) if folder.is_dir() and not missing(folder)]
    if len(others) == 1:
        return others[0]
    if others:
        raise InputError(
            f"Both {others[0]} and {others[1]} hold the PNGs that {path} names. Name the right one {usual}."
        )
    raise InputError(f"No folder beside {path} holds all its PNGs, such as {missing(usual)}. Put them in {usual}.")
