"""The breadth benchmark's inputs, all made from one photo."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIZES = {"320 px": (320, 240), "640 px": (640, 480), "1080p": (1920, 1080), "4K": (3840, 2160)}
USUAL = "640 px"


def picture(photo: Path, size: str = USUAL) -> NDArray[np.uint8]:
    with Image.open(photo) as opened:
        return np.array(opened.convert("RGB").resize(SIZES[size]))


def crowds(photo: Path) -> dict[str, NDArray[np.uint8]]:
    usual = picture(photo)
    return {"blank": np.full_like(usual, 128), "usual": usual, "tiled": np.tile(usual[::3, ::3], (3, 3, 1))}


def write_folder(folder: Path, photo: Path, counts: dict[str, int]) -> Path:
    """So many JPEG files of each size. All but the first of a size are links."""
    folder.mkdir()
    for size, count in counts.items():
        Image.fromarray(picture(photo, size)).save(first := folder / f"{size} 0.jpg", quality=90)
        for at in range(1, count):
            (folder / f"{size} {at}.jpg").hardlink_to(first)
    return folder
