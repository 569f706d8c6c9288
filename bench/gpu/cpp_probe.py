"""Build the C++ code with its tests, and call it through tests/plugins/native/probe.cpp."""

import ctypes
import fcntl
import os
import subprocess
import zlib
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_int64, c_size_t, c_uint64
from pathlib import Path
from typing import Any

from deploycc.engine.plugin_library import SOURCES, compile_libraries
from deploycc.errors import DeployccError
from deploycc.files import StrPath
from deploycc.plans.schema import Plan, Variant


def build_tree(*, optimized: bool) -> Path:
    """A CMake build folder that is up to date. Each TENSORRT_ROOT has its own, and processes may share one."""
    build_type = "Release" if optimized else "None"  # Without debug information it compiles faster.
    folder = SOURCES.parent / "build" / f"{build_type}-{zlib.crc32(os.fsencode(os.getenv('TENSORRT_ROOT', ''))):x}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        compile_libraries(folder, CMAKE_BUILD_TYPE=build_type, CMAKE_CXX_FLAGS="-Werror")
    return folder


def run_example(build: Path, *arguments: StrPath) -> tuple[int, str]:
    """The example's exit status, and all that it printed."""
    command = [build / "bin" / "deploycc_predict", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, done.stdout


def _array(kind: Any, values: Sequence[Any]) -> Any:
    return (kind * len(values))(*values)


class Probe:
    def __init__(self, build: Path) -> None:
        self._library = ctypes.CDLL(str(build / "tests" / "libprobe.so"))

    def call(self, name: str, *arguments: Any) -> None:
        function = self._library[f"deploycc_{name}"]
        function.restype = c_char_p
        if error := function(*arguments):
            raise DeployccError(error.decode())

    def launch(
        self,
        plan: Plan,
        addresses: Sequence[int],
        sizes: Mapping[str, int],
        stream: int,
        workspace: int = 0,
        variant: Variant | None = None,
    ) -> None:
        """As `Launcher.launch`. The executor is given the inputs' shapes, and binds their dimensions itself."""
        shapes = [slot.dims(sizes) for slot in plan.inputs]
        parameters = sorted(sizes.keys() - plan.bind(shapes).keys())
        self.call(
            "launch",
            plan.model_dump_json().encode(),
            c_size_t(plan.variants.index(variant) if variant else 0),
            _array(c_int64, [value for shape in shapes for value in (len(shape), *shape)]),
            c_size_t(len(parameters)),
            _array(c_char_p, [name.encode() for name in parameters]),
            _array(c_int64, [sizes[name] for name in parameters]),
            _array(c_uint64, addresses),
            c_uint64(workspace),
            c_uint64(stream),
        )
