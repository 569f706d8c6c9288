"""`decoupled-solo-tiny`: Decoupled SOLO at a small width, trained on generated scenes of shapes."""

from deploycc.builtin import tiny
from deploycc.models.solo import Solo

CLASSES = tiny.SHAPES


def build() -> Solo:
    """The architecture, with random weights."""
    return Solo(tiny.solo_settings("decoupled"))
