"""Read MaX-DeepLab's settings from deeplab2's own config, which is in the text format of protocol buffers."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from deploycc.errors import InputError
from deploycc.files import read_text

SUFFIXES = (".textproto", ".pbtxt")
COCO_CLASSES, COCO_THINGS = 133, 80

_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[\w.+-]+|\S""")
_CLOSERS = {"{": "}", "<": ">", "[": "]"}
_NAME = re.compile(r"[A-Za-z_]\w*")
_FLAGS = {"true": True, "True": True, "t": True, "false": False, "False": False, "f": False}
# Each field with deeplab2's default, and the only value that is supported.
_FIXED: dict[str, tuple[Any, Any]] = {
    "model_options.backbone.name": ("resnet50", "max_deeplab_s"),
    "model_options.backbone.output_stride": (32, 16),
    "model_options.backbone.use_squeeze_and_excite": (False, False),
    "model_options.max_deeplab.pixel_space_head.head_conv_type": ("depthwise_separable_conv",) * 2,
    "eval_dataset_options.dataset": ("", "coco_panoptic"),  # The other datasets do not list things first.
    "eval_dataset_options.resize_factor": (0, 0),
    "evaluator_options.transformer_post_processing": ("pixelwise", "pixelwise"),
    "evaluator_options.add_flipped_images": (False, False),
    "evaluator_options.eval_scales": (1.0, 1.0),
}
# Each of our settings with its field, and deeplab2's default.
_SETTINGS = {
    "norm_eps": ("trainer_options.solver_options.batchnorm_epsilon", 1e-3),
    "class_threshold": ("evaluator_options.transformer_class_confidence_threshold", 0.7),
    "pixel_threshold": ("evaluator_options.pixel_confidence_threshold", 0.4),
    "thing_area": ("evaluator_options.thing_area_limit", 0),
    "stuff_area": ("evaluator_options.stuff_area_limit", 0),
}


def _scalar(token: str) -> Any:
    if len(token) > 1 and token[0] in "'\"":
        return token[1:-1]
    if _NAME.fullmatch(token):
        return _FLAGS.get(token, token)
    try:
        return int(token) if token.lstrip("+-").isdecimal() else float(token.rstrip("fF"))
    except ValueError:
        raise ValueError(f"{token!r} stands where a value should") from None


def _fields(tokens: Iterator[str]) -> dict[str, list[Any]]:
    """The values of each field, by its dotted path."""
    fields = defaultdict(list)
    inside: list[tuple[str, str]] = []  # The name and the closing bracket of each open message or list.
    name = ""
    for token in tokens:
        listing = bool(inside) and inside[-1][1] == "]"
        if token in ":,;":
            continue
        if token in _CLOSERS and (name or listing):
            inside.append((name, _CLOSERS[token]))
        elif inside and token == inside[-1][1] and not name:
            inside.pop()
        elif name or listing:
            fields[".".join(filter(None, [*(outer for outer, _ in inside), name]))].append(_scalar(token))
        elif _NAME.fullmatch(token):
            name = token
            continue
        else:
            raise ValueError(f"{token!r} stands where a field's name should")
        name = ""
    if inside or name:
        raise ValueError(f"it ends inside {name or inside[0][0]}")
    return dict(fields)


def read_config(path: Path) -> dict[str, Any]:
    """The settings that weights cannot tell. A config that asks for anything unsupported is refused."""
    try:
        fields = _fields(token for token in _TOKEN.findall(read_text(path, "config")) if token[0] != "#")
    except ValueError as error:
        raise InputError(f"The config {path} is not a text protocol buffer: {error}. Give deeplab2's own.") from None
    for field, (default, supported) in _FIXED.items():
        if wrong := [value for value in fields.get(field, [default]) if value != supported]:
            raise InputError(
                f"The config {path} has {field} = {wrong[0]!r}, and deploycc supports only {supported!r}. "
                "Use a MaX-DeepLab-S config for COCO, or give the settings as YAML."
            )
    crop, least, most = (
        fields.get(f"eval_dataset_options.{name}", []) for name in ("crop_size", "min_resize_value", "max_resize_value")
    )
    if not crop or not least or len({*crop, *least, *most}) > 1:
        raise InputError(
            f"The config {path} has crop_size {crop}, min_resize_value {least} and max_resize_value {most} in its "
            "eval_dataset_options. deploycc scales each image to fit a square canvas: set all three to its side."
        )
    settings = {name: fields.get(field, [default])[-1] for name, (field, default) in _SETTINGS.items()}
    return {"size": crop[0], "classes": COCO_CLASSES, "things": COCO_THINGS, **settings}
