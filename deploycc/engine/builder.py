"""Parse and build with Polygraphy. This runs in a child process, whose environment picks the TensorRT."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from polygraphy.backend.trt import EngineBytesFromNetwork, NetworkFromOnnxPath, Profile
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from deploycc.bundle.manifest import AnyManifest
from deploycc.cuda import find_gpu
from deploycc.engine.libraries import TITLES, Library, builder_config, import_library
from deploycc.engine.plugin import register_plugin
from deploycc.engine.tensors import input_ranges
from deploycc.errors import DeployccError, InputError


def build(
    library: Library,
    onnx_path: Path,
    engine_path: Path,
    manifest: AnyManifest,
    plugins: int,
    sm: Sequence[int],
    adapter: Path | None = None,
    embed: bool = False,
    capturable: bool = True,
    *,
    progress: Callable[[str], None],
) -> tuple[str, str]:
    """Returns TensorRT's version and the GPUs that it built for. `adapter` is the C++ plugin library, if it is used."""
    trt = import_library(library)
    if adapter is None:
        register_plugin(library)
    elif not trt.get_plugin_registry().load_library(str(adapter)):
        raise InputError(f"{TITLES[library]} cannot load {adapter}. Run `deploycc build-plugins` on this machine.")
    log = engine_path.with_suffix(".log")
    G_LOGGER.module_severity, G_LOGGER.colors, G_LOGGER.log_file = G_LOGGER.ERROR, False, str(log)
    try:
        progress("parsing")
        builder, network, parser = NetworkFromOnnxPath(str(onnx_path), strongly_typed=True)()
        found = sum(layer.type == trt.LayerType.PLUGIN_V3 for layer in network)
        if found != plugins:
            raise DeployccError(f"The graph has {plugins} plugin nodes, but {TITLES[library]} parsed {found}.")
        profile = Profile()
        for name, shapes in input_ranges(manifest).items():
            profile.add(name, *shapes)
        options = {"profiles": [profile], "progress_monitor": _monitor(trt, progress)}
        options["profiling_verbosity"] = trt.ProfilingVerbosity.DETAILED  # For the inspector to show layouts.
        config, targets = builder_config(library, builder, network, sm, find_gpu(), capturable, **options)
        if embed:
            config.plugins_to_serialize = [str(adapter)]
        engine_path.write_bytes(EngineBytesFromNetwork((builder, network, parser), config)())
        if embed and adapter and adapter.read_bytes() not in engine_path.read_bytes():
            raise DeployccError(f"{TITLES[library]} left the plugin library out. Build without --embed-plugins.")
    except PolygraphyException as error:
        said = [line.strip() for line in log.read_text().splitlines() if line.strip()][:6] or [str(error)]
        raise DeployccError("\n".join([f"{TITLES[library]} cannot build this model:", *said])) from None
    finally:
        log.unlink(missing_ok=True)
    return trt.__version__, targets


def _monitor(trt: Any, progress: Callable[[str], None]) -> Any:
    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}

        def phase_start(self, phase: str, _parent: str | None, steps: int) -> None:
            self.steps[phase] = steps
            progress(phase)

        def step_complete(self, phase: str, step: int) -> bool:
            progress(f"{phase}, {step + 1} of {self.steps[phase]}")
            return True

        def phase_finish(self, phase: str) -> None:
            self.steps.pop(phase, None)

    return Monitor()
