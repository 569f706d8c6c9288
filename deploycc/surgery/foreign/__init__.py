"""Surgery on an ONNX file from anywhere. docs/onnx.md says what it does to one."""

from deploycc.surgery.foreign.adoption import adopt, normalized
from deploycc.surgery.foreign.normalize import runnable
from deploycc.surgery.foreign.report import Report

__all__ = ["Report", "adopt", "normalized", "runnable"]
