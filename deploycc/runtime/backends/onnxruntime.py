"""The portable model in ONNX Runtime, on the CPU. FP32 and INT8 runs import neither onnx nor the graph passes."""

from __future__ import annotations

import os
import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import onnxruntime

from deploycc.bundle.calibration import INT8_CPU_MODEL, Calibration, read_calibration
from deploycc.bundle.manifest import CPU_MODEL, MODEL, Precision
from deploycc.bundle.store import AnyBundle, Bundle
from deploycc.data.inputs import Arrays
from deploycc.errors import UnavailableError
from deploycc.runtime.backends.base import HostBackend

if TYPE_CHECKING:
    import onnx


def session_options(*, simulated: bool = False) -> onnxruntime.SessionOptions:
    """With `simulated`, Q/DQ nodes run as written, and are not fused into the CPU's own INT8 kernels."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Errors still raise.
    # Left to itself it counts the machine's cores, not those that this process may use.
    if len(cores := os.sched_getaffinity(0)) < (os.cpu_count() or 0):
        options.intra_op_num_threads = len(cores)
    # Idle threads stop spinning when a run ends, and leave the cores to decoding and pasting.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_quant_qdq", str(int(simulated)))
    options.enable_mem_pattern = False  # It plans memory anew for each image size, which costs more than it saves.
    return options


def inference_session(content: Path | bytes, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    # That optimizer moves Q ahead of the stem's MaxPool, whose uint8 kernel is 20 times as slow.
    disabled = ["QDQPropagationTransformer"]
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"], disabled_optimizers=disabled)


class Session:
    def __init__(self, model: Path | onnx.ModelProto, *, simulated: bool = False) -> None:
        options = session_options(simulated=simulated)
        content = model if isinstance(model, Path) else model.SerializeToString()
        try:
            self._session = inference_session(content, options)
        except Exception as error:
            if op := re.search(r"deploycc:User_(\w+)_\d+\(-1\) is not a registered", str(error)):
                raise UnavailableError(
                    f"The op {op[1]} has no ONNX form, so ONNX Runtime can neither run nor calibrate this model. Use "
                    "the tensorrt backend, or give the op a `body` and export again (docs/plugins.md)."
                ) from None
            raise
        self.inputs = [tensor.name for tensor in self._session.get_inputs()]
        self._outputs = [tensor.name for tensor in self._session.get_outputs()]

    def run(self, values: Arrays) -> Arrays:
        """Takes what it needs from `values`."""
        results = self._session.run(None, {name: values[name] for name in self.inputs})
        return dict(zip(self._outputs, results, strict=True))


def _lowered_session(
    model: onnx.ModelProto, precision: Precision, calibration: Calibration, stages: Literal["none", "dense", "all"]
) -> tuple[Session, dict[str, str]]:
    """A session for the model at this precision, and the output that holds each stage asked for."""
    from deploycc.surgery.graph import to_graph, to_model
    from deploycc.surgery.markers import expose, named_tensors
    from deploycc.surgery.passes import lower_for_cpu

    graph = to_graph(model)
    tensors = named_tensors(graph, dense_only=stages == "dense")
    lower_for_cpu(graph, precision, calibration)
    names = {} if stages == "none" else expose(graph, tensors)
    return Session(to_model(graph), simulated=precision != "int8"), names


def _model_file(bundle: AnyBundle, precision: Precision) -> Path:
    return bundle.file(CPU_MODEL if precision == "fp32" and CPU_MODEL in bundle.manifest.files else MODEL)


def open_session(bundle: AnyBundle, precision: Precision, trial: Calibration | None = None) -> Session:
    """`trial` takes the place of the bundle's calibration."""
    calibration = trial or read_calibration(bundle, precision)
    if precision == "fp32":
        return Session(_model_file(bundle, precision))
    if precision == "int8" and not trial:
        return Session(bundle.file(INT8_CPU_MODEL))
    import onnx

    return _lowered_session(onnx.load(bundle.file(MODEL)), precision, calibration, "none")[0]


class StagedSession:
    """A session that also returns the marked stages. With `dense_only`, just those before the first op."""

    def __init__(
        self,
        model: onnx.ModelProto,
        precision: Precision = "fp32",
        calibration: Calibration | None = None,
        *,
        dense_only: bool = False,
    ) -> None:
        stages: Literal["dense", "all"] = "dense" if dense_only else "all"
        self._session, self._names = _lowered_session(model, precision, calibration or Calibration(), stages)

    def trace(self, inputs: Arrays) -> Arrays:
        values = self._session.run(inputs)
        return {name: values[tensor] for name, tensor in self._names.items()}


class OnnxRuntimeBackend(HostBackend):
    """`fp16` and `int8-tensorrt` round as an engine does, to show what that costs. They are slower than FP32."""

    def __init__(self, bundle: Bundle, precision: Precision | None, trial: Calibration | None = None) -> None:
        """`trial` takes the place of the bundle's calibration."""
        super().__init__(bundle.manifest.postprocess)
        self._bundle, self.precision, self._trial = bundle, precision or "fp32", trial
        self._session = open_session(bundle, self.precision, trial)

    @cached_property
    def _staged(self) -> StagedSession:
        import onnx

        calibration = self._trial or read_calibration(self._bundle, self.precision)
        return StagedSession(onnx.load(_model_file(self._bundle, self.precision)), self.precision, calibration)

    def run(self, inputs: Arrays, *, stages: bool = False) -> Arrays:
        return self._staged.trace(inputs) if stages else self._session.run(inputs)
