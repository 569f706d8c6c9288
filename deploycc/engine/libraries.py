"""Everything that differs between TensorRT 10, TensorRT 11 and TensorRT-RTX."""

import importlib
import importlib.util
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from deploycc.cuda import Gpu
from deploycc.errors import UnavailableError, first_line

Library = Literal["tensorrt", "tensorrt_rtx"]
TITLES: dict[Library, str] = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
_RTX_DEFAULT_TARGETS = (80, 86, 89, 120, 121)
_RTX_TARGETS = (75, *_RTX_DEFAULT_TARGETS)


def installed() -> list[Library]:
    return [library for library in TITLES if importlib.util.find_spec(library)]


def choose_builder(gpu: Gpu | None) -> Library:
    """Full TensorRT is preferred, but it times its kernels on the GPU and so cannot build without one."""
    for library in installed():
        if gpu or library == "tensorrt_rtx":
            return library
    if installed():
        raise UnavailableError("TensorRT needs a GPU to build. To build without one, `pip install tensorrt-rtx`.")
    raise UnavailableError("No TensorRT is installed. Install the `tensorrt-rtx` or the `tensorrt` package.")


def check_targets(library: Library, sm: Sequence[int], gpu: Gpu | None) -> None:
    """Refuse to build an engine that could not run on an architecture that was asked for."""
    local = [gpu.sm] if gpu else []
    if library == "tensorrt_rtx" and (missed := sorted({*sm} - {*_RTX_TARGETS, *local})):
        raise UnavailableError(
            f"TensorRT-RTX builds for sm {', '.join(map(str, _RTX_TARGETS))}, and not for sm "
            f"{', '.join(map(str, missed))}. For that, build on such a GPU, with full TensorRT."
        )


def import_library(library: Library) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise UnavailableError(
            f"{TITLES[library]} cannot be imported ({first_line(error)}). Install the "
            f"`{library.replace('_', '-')}` package, or rebuild the engine with `deploycc build-engine`."
        ) from None


@contextmanager
def builder_environment(library: Library) -> Iterator[dict[str, str]]:
    """Environment variables for the process that builds."""
    with tempfile.TemporaryDirectory() as links:
        environment = {"POLYGRAPHY_USE_TENSORRT_RTX": str(int(library == "tensorrt_rtx"))}
        # To import a plugin, RTX's parser opens "libtensorrt_rtx.so", and aborts the process if that fails.
        # The wheel has only the name with a version, so give the loader the other.
        if library == "tensorrt_rtx" and (wheel := importlib.util.find_spec("tensorrt_rtx_libs")) and wheel.origin:
            real = min(Path(wheel.origin).parent.glob("libtensorrt_rtx.so*"))
            (Path(links) / "libtensorrt_rtx.so").symlink_to(real)
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [links, os.getenv("LD_LIBRARY_PATH")]))
        yield environment


def builder_config(
    library: Library,
    builder: Any,
    network: Any,
    sm: Sequence[int],
    gpu: Gpu | None,
    capturable: bool,
    **options: Any,
) -> tuple[Any, str]:
    """The builder's config, and in words the GPUs that it targets. `sm` is what the user asked for, if any."""
    from polygraphy.backend.tensorrt_rtx import CreateConfigRTX
    from polygraphy.backend.trt import CreateConfig

    trt = import_library(library)
    if library == "tensorrt":
        config, targets = CreateConfig(**options)(builder, network), str(gpu)
    else:
        named = [each for each in sm if each in _RTX_TARGETS]
        if gpu and gpu.sm not in (named or _RTX_DEFAULT_TARGETS) and (not sm or gpu.sm in sm):
            target, targets = {"use_gpu": True}, str(gpu)
        else:
            target = {"compute_capabilities": [divmod(each, 10) for each in named] or None}  # type: ignore[dict-item]
            targets = "sm " + ", ".join(map(str, named or _RTX_DEFAULT_TARGETS))
        config = CreateConfigRTX(**target, **options)(builder, network)
        if capturable:
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    config.clear_flag(trt.BuilderFlag.TF32)  # FP32 means FP32.
    return config, targets


class ContextFactory:
    """Makes execution contexts that bring no device memory, so that all can share one block."""

    def __init__(self, library: Library, engine: Any) -> None:
        trt = import_library(library)
        self._engine = engine
        self._choice = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if library == "tensorrt_rtx":
            config = engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(self._choice)
            # RTX compiles kernels for each shape. Left to do so in the background, it would have its slow
            # general ones captured in our CUDA graph for good.
            config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._cache = config.create_runtime_cache()
            config.set_runtime_cache(self._cache)
            self._choice = config

    def __call__(self) -> Any:
        return self._engine.create_execution_context(self._choice)
