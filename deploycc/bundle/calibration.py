"""The content of calibration.json: all that a later build needs, so that it needs no images.

Tensors are named as in model.onnx. A layer is named by its weights, which several nodes may share.
"""

from typing import Literal

from pydantic import ValidationError

from deploycc.bundle.manifest import Precision
from deploycc.bundle.store import AnyBundle
from deploycc.errors import InputError, UnavailableError, invalid_fields
from deploycc.record import Record

CALIBRATION = "calibration.json"
INT8_CPU_MODEL = "int8-cpu.onnx"
REPORT = "calibration.html"

Target = Literal["tensorrt", "onnxruntime"]


class Calibration(Record):
    ranges: dict[str, tuple[float, float]] = {}  # noqa: RUF012 (pydantic copies defaults)
    wide: tuple[str, ...] = ()  # Tensors and weights too large for FP16. Whatever touches one stays FP32.
    int8_layers: dict[Target, tuple[str, ...]] = {}  # noqa: RUF012


def read_calibration(bundle: AnyBundle, precision: Precision) -> Calibration:
    """FP16 does without one. INT8 does not."""
    calibration = Calibration()
    if precision != "fp32" and CALIBRATION in bundle.manifest.files:
        try:
            calibration = Calibration.model_validate_json(bundle.file(CALIBRATION).read_bytes())
        except ValidationError as error:
            raise InputError(f"{CALIBRATION} is not valid ({invalid_fields(error)}). Calibrate again.") from None
    if precision.startswith("int8") and not calibration.int8_layers:
        raise UnavailableError(f"INT8 needs ranges. Run `deploycc calibrate {bundle.folder} --images DIR`.")
    return calibration
