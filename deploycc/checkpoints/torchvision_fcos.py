"""Build the torchvision FCOS that a state dict belongs to."""

from pathlib import Path

from pydantic import PositiveFloat
from torchvision.models.detection.fcos import FCOS
from torchvision.ops import FrozenBatchNorm2d

from deploycc import progress
from deploycc.checkpoints.read import FACTORY_CURE, State, load_state
from deploycc.checkpoints.resnet import trunk_of
from deploycc.checkpoints.settings import validated
from deploycc.errors import InputError
from deploycc.record import Record


class Config(Record):
    """What weights do not record, under the names and with the defaults of torchvision's `FCOS`."""

    min_size: int = 800
    max_size: int = 1333
    image_mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    score_thresh: float = 0.2
    nms_thresh: float = 0.6
    detections_per_img: int = 100
    topk_candidates: int = 1000


def recognises(state: State) -> bool:
    return "head.regression_head.bbox_ctrness.weight" in state


def build(state: State, settings: dict[str, object], path: Path) -> FCOS:
    config = validated(Config, settings)
    try:
        backbone = trunk_of(state, levels="P3-P7").build(FrozenBatchNorm2d)
        model = FCOS(backbone, len(state["head.classification_head.cls_logits.weight"]), **dict(config))
    except KeyError as error:
        raise InputError(f"{path} is not a ResNet-FPN FCOS: it has no {error}. {FACTORY_CURE}") from None
    load_state(model, state, path)
    progress.note(
        "A checkpoint holds no settings. Unless an option or --config gives them, torchvision's defaults apply."
    )
    return model
