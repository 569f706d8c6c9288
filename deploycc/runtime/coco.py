"""Detections as a COCO results list."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from deploycc.data.detections import Detections
from deploycc.files import StrPath, replacing


def image_ids(names: Collection[str]) -> dict[str, int]:
    """The numbers that the files are named by, as in COCO itself, or else their positions from 1."""
    stems = [PurePath(name).stem for name in names]
    numbers = [int(stem) for stem in stems if stem.isdecimal()]
    return dict(zip(names, numbers if len(set(numbers)) == len(names) else range(1, len(names) + 1), strict=True))


def encode_mask(window: NDArray[np.int32], crop: NDArray[np.bool_], size: tuple[int, int]) -> dict[str, Any]:
    """Compressed run-length encoding, column by column, without making the full-size mask."""
    height, width = size
    ringed = np.zeros((len(crop) + 2, crop.shape[1]), np.bool_)
    ringed[1:-1] = crop
    # Changes are sought row by row, as memory lies, and `unique` then sorts them by column.
    rows, columns = np.divmod(np.flatnonzero(ringed[1:] != ringed[:-1]), max(crop.shape[1], 1))
    changes = (columns + int(window[0])) * height + rows + int(window[1])
    # A run that ends at the foot of a column and one that starts at the head of the next are one run.
    places, uses = np.unique(changes[changes < height * width], return_counts=True)
    counts = np.diff(places[uses == 1], prepend=0, append=height * width)
    encoded = coco_mask.frPyObjects({"size": [height, width], "counts": counts.tolist()}, height, width)
    return {"size": [height, width], "counts": encoded["counts"].decode()}


def records(found: Detections, file_name: str, image_id: int) -> Iterator[dict[str, Any]]:
    for at, (x1, y1, x2, y2) in enumerate(found.boxes.tolist()):
        record = {
            "file_name": file_name,
            "image_id": image_id,
            "category_id": int(found.labels[at]),
            "score": float(found.scores[at]),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
        }
        if found.has_masks:
            record["segmentation"] = encode_mask(found.windows[at], found.crops[at], found.image_size)
        if found.polygons is not None:
            record["polygon"] = found.polygons[at].ravel().tolist()
        if found.keypoints is not None:
            record["keypoints"] = [value for x, y, _ in found.keypoints[at].tolist() for value in (x, y, 1)]
            record["keypoint_scores"] = found.keypoints[at, :, 2].tolist()
        yield record


@contextmanager
def results_file(path: StrPath, names: Collection[str]) -> Iterator[Callable[[str, Detections], None]]:
    """Yields a function that adds one named image's detections. They stream to disk, a record a line."""
    ids, separator = image_ids(names), b"\n"
    with replacing(path) as file:

        def add(name: str, found: Detections) -> None:
            nonlocal separator
            for record in records(found, name, ids[name]):
                file.write(separator + json.dumps(record).encode())
                separator = b",\n"

        file.write(b"[")
        yield add
        file.write(b"\n]\n")
