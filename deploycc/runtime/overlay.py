"""Draw detections on their image."""

import colorsys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from deploycc.data.detections import Detections
from deploycc.errors import printable


def _colour(instance: int) -> tuple[int, ...]:
    """Hues a golden angle apart, so that neighbours in the list differ."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(instance * 0.618034 % 1, 0.8, 1.0))


def draw_overlay(pixels: NDArray[np.uint8], found: Detections, classes: Sequence[str], min_score: float) -> Image.Image:
    picture = Image.fromarray(pixels).copy()
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(max(12, max(picture.size) // 48))
    shown = np.flatnonzero(found.scores >= min_score)[::-1].tolist()  # The best is drawn last, on top.
    for at in shown:
        if found.has_masks and found.crops[at].any():
            mask = Image.fromarray(np.pad(found.crops[at], 2).astype(np.uint8) * 255)
            inner = np.asarray(mask.filter(ImageFilter.MinFilter(5))) > 0
            opacity = Image.fromarray(np.where(inner, np.uint8(110), np.asarray(mask)))  # A solid outline.
            picture.paste(_colour(at), (int(found.windows[at, 0]) - 2, int(found.windows[at, 1]) - 2), opacity)
    for at in shown:
        x1, y1, x2, y2 = found.boxes[at].tolist()
        text = f"{printable(classes[found.labels[at]], keep='')} {found.scores[at]:.2f}"
        _, _, width, height = draw.textbbox((0, 0), text, font)
        x, y = max(0, min(x1, picture.width - width - 4)), max(0, y1 - height - 2)
        draw.rectangle((x1, y1, x2, y2), outline=_colour(at))
        draw.rectangle((x, y, x + width + 4, y + height + 2), fill=_colour(at))
        draw.text((x + 2, y), text, fill="black", font=font)
    if found.keypoints is not None:  # Last, so that no caption hides one.
        radius = max(2, max(picture.size) // 250)
        for at in shown:
            for x, y, _ in found.keypoints[at].tolist():
                draw.circle((x, y), radius, fill=_colour(at), outline="black")
    return picture
