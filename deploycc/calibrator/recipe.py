"""A family's defaults for calibration."""

from pathlib import Path
from typing import Self

import yaml

from deploycc.record import Record


class Recipe(Record):
    """recipes.yaml explains each field."""

    method: str
    percentile: float
    min_channels: int
    keep_last_layers: bool
    fp16_headroom: float
    max_drop_annotated: float
    max_drop_unannotated: float

    @classmethod
    def of(cls, family: str) -> Self:
        recipes = yaml.safe_load(Path(__file__).with_name("recipes.yaml").read_bytes())
        return cls.model_validate(recipes["default"] | recipes.get(family, {}))
