"""Read a YAML or JSON config."""

from collections.abc import Mapping
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from deploycc.errors import InputError, invalid_fields
from deploycc.files import StrPath, read_text
from deploycc.record import Record

R = TypeVar("R", bound=Record)


def read_settings(path: StrPath | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        settings = yaml.safe_load(read_text(path, "config")) or {}
    except yaml.YAMLError as error:
        raise InputError(f"The config {path} is not YAML or JSON: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise InputError(f"The config {path} must map names to values, such as `box_nms_thresh: 0.6`.")
    return settings


def validated(kind: type[R], settings: Mapping[str, Any]) -> R:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        keys = ", ".join(kind.model_fields)
        raise InputError(f"The config is not valid ({invalid_fields(error)}). Its keys are: {keys}.") from None
