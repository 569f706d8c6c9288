"""The trained models and the pictures that ship with deploycc. The recipes that made them are in models/."""

from pathlib import Path

_FOLDER = Path(__file__).parent
IMAGES = _FOLDER / "images"
# Each name's module has `build()` and `CLASSES`, and its weights are in `<name>.safetensors`.
_NAMES = ("maskrcnn-tiny", "solo-tiny", "decoupled-solo-tiny", "solov2-tiny", "polarmask-tiny", "maxdeeplab-tiny")
MODELS = {name: f"{__name__}.{name.replace('-', '_')}" for name in _NAMES}


def weights_of(name: str) -> Path:
    return _FOLDER / f"{name}.safetensors"
