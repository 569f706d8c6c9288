"""What this machine has: for `doctor`, and for every report that gives a time."""

import os
import platform
import re
from importlib import import_module, metadata
from pathlib import Path

from deploycc import __version__
from deploycc.cuda import find_gpu

_PACKAGES = (
    "torch",
    "torchvision",
    "onnx",
    "onnxruntime",
    "triton",
    "polygraphy",
    "tensorrt",
    "tensorrt-rtx",
)
# The instructions that decide how fast FP32, INT8 and BF16 are, on x86 and on Arm.
_FEATURES = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8", "asimddp", "i8mm", "bf16")


def hardware() -> dict[str, str | int | None]:
    cpu = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", cpu)
    gpu = find_gpu()
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "cpu_features": " ".join(name for name in _FEATURES if re.search(rf"\b{name}\b", cpu)),
        "gpu": str(gpu) if gpu else None,
    }


def has_bf16() -> bool:
    """Whether the CPU multiplies in BF16: x86's avx512_bf16 or amx_bf16, or Arm's bf16."""
    return "bf16" in Path("/proc/cpuinfo").read_text()


def versions() -> dict[str, str | None]:
    """None for a package that is not installed."""

    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    return {
        "deploycc": __version__,
        "python": platform.python_version(),
        **{p: version(p) for p in _PACKAGES},
    }


def check_import(module: str) -> None:
    """For a worker to run, since a broken install can crash the process that imports it."""
    import_module(module)
