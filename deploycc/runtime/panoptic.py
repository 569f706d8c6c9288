"""Panoptic results in COCO's format: a JSON file, and a folder with a PNG of segment ids for each image."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from deploycc.data.detections import Detections
from deploycc.data.images import contained
from deploycc.errors import InputError
from deploycc.files import StrPath, replacing
from deploycc.runtime.coco import image_ids

_SHIFTS = np.array([0, 8, 16], np.uint32)  # An id is red + 256 green + 65536 blue, and 0 is void.


def ids_of(pixels: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """[H, W, 3] RGB -> [H, W]."""
    return pixels @ (1 << _SHIFTS)


def png_folder(path: StrPath) -> Path:
    """Where a JSON file's PNGs belong: by COCO's convention, in a folder with the same name but no suffix."""
    path = Path(path)
    return path.with_name(path.stem if path.suffix else f"{path.name}-segments")


def _png_names(names: Collection[str]) -> dict[str, str]:
    """A name loses its suffix, as in COCO, unless that would make two alike. None leads out of the folder."""
    paths = {name: contained(name) for name in names}
    uses = Counter(path.with_suffix("") for path in paths.values())
    unique = max(uses.values(), default=1) == 1
    return {name: f"{(path.with_suffix('') if unique else path).as_posix()}.png" for name, path in paths.items()}


def _write_png(found: Detections, path: Path) -> list[dict[str, Any]]:
    """Returns the `segments_info`."""
    # An odd factor keeps ids distinct and void at 0, and this one gives neighbouring rows unlike colours.
    ids = np.arange(len(found) + 1, dtype=np.uint32) * 0x9E3779 & 0xFFFFFF
    colours = (ids[:, None] >> _SHIFTS).astype(np.uint8)
    with replacing(path) as file:
        Image.fromarray(colours.take(found.segments, 0)).save(file, "PNG", compress_level=3)
    return [
        {
            "id": int(ids[at + 1]),
            "category_id": int(found.labels[at]),
            "area": int(np.count_nonzero(found.crops[at])),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "iscrowd": 0,
            "score": float(found.scores[at]),
        }
        for at, (x1, y1, x2, y2) in enumerate(found.windows.tolist())
    ]


@contextmanager
def panoptic_file(
    path: StrPath, files: Mapping[str, Path], classes: Sequence[str], things: int
) -> Iterator[Callable[[str, Detections], None]]:
    """Yields a function that adds the segments of one of the named images. Its PNG goes into `png_folder(path)`.

    A category's id is the model's label, and labels 1 to `things` are things.
    """
    folder, ids, pngs = png_folder(path), image_ids(files), _png_names(files)
    if lost := {(folder / png).resolve() for png in pngs.values()} & {file.resolve() for file in files.values()}:
        raise InputError(f"The PNGs of {path} go into {folder}, and would replace {min(lost)}. Choose another name.")
    images: list[dict[str, Any]] = []
    with replacing(path) as file:

        def add(name: str, found: Detections) -> None:
            segments = _write_png(found, folder / pngs[name])
            record = {"image_id": ids[name], "file_name": pngs[name], "segments_info": segments}
            file.write((b",\n" if images else b"\n") + json.dumps(record).encode())
            height, width = found.image_size
            images.append({"id": ids[name], "file_name": name, "width": width, "height": height})

        file.write(b'{"annotations": [')
        yield add
        categories = [{"id": at, "name": name, "isthing": int(at <= things)} for at, name in enumerate(classes)][1:]
        file.write(f'\n],\n"images": {json.dumps(images)},\n"categories": {json.dumps(categories)}}}\n'.encode())
