"""The deployable module in PyTorch, on the CPU, with each op's reference."""

from typing import Any

from deploycc.bundle.manifest import Precision
from deploycc.data.inputs import Arrays
from deploycc.errors import UnavailableError
from deploycc.models.trace import trace_module
from deploycc.runtime.backends.base import HostBackend
from deploycc.sources.base import Source


class TorchBackend(HostBackend):
    def __init__(self, source: Source, precision: Precision | None) -> None:
        if precision not in (None, "fp32"):
            raise UnavailableError(f"The torch backend is the FP32 reference. For {precision}, choose another.")
        super().__init__(source.postprocess())
        self.precision = "fp32"
        self._module: Any = source.deployable()

    def run(self, inputs: Arrays, *, stages: bool = False) -> Arrays:
        seen = trace_module(self._module, inputs)
        return seen if stages else {name: seen[name] for name in self._module.OUTPUTS}
