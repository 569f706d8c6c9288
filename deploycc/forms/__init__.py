"""From a model's compact outputs to results in the original image: one module for each `Postprocess.form`.

The part of the image that a mask can touch is its *window*. Only the window's pixels, its *crop*, are ever computed
or copied. Each form does that on the host, and as the plans in `plans.py` on a GPU.
"""

from deploycc.bundle.manifest import Postprocess
from deploycc.forms.base import Boxes, Form, Keypoints
from deploycc.forms.box_masks import BoxMasks, SampledMasks
from deploycc.forms.maps import MapMasks, Segments
from deploycc.forms.polygons import Polygons

_FORMS: dict[str, type[Form]] = {kind.name: kind for kind in (BoxMasks, MapMasks, Segments, Polygons, Boxes, Keypoints)}


def form_of(settings: Postprocess) -> Form:
    return (SampledMasks if settings.pasting == "sample" else _FORMS[settings.form])(settings)
