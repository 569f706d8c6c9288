"""Build the C++ libraries with CMake, from the sources that ship in the wheel."""

import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from deploycc import progress
from deploycc.errors import DeployccError, InputError, UnavailableError
from deploycc.files import StrPath

PLUGINS = "libdeploycc_plugins.so"  # For TensorRT's `loadLibrary`.
REGISTER = "libdeploycc_register.so"  # For hosts that only `dlopen`.

_PACKAGE = Path(__file__).parents[1]
SOURCES = _PACKAGE / "cpp" if (_PACKAGE / "cpp").is_dir() else _PACKAGE.parent / "plugins"  # A wheel, or a checkout.


def run_cmake(*arguments: StrPath) -> None:
    cmake = shutil.which("cmake") or shutil.which("cmake", path=sysconfig.get_path("scripts"))
    if not cmake:
        raise UnavailableError("Building the C++ libraries needs CMake. Run `pip install cmake`.")
    done = subprocess.run([cmake, *arguments], capture_output=True, text=True, errors="replace")
    if refusal := re.search(r"^CMake Error.*\(message\):\n((?: .*\n)+)", done.stderr, re.MULTILINE):
        raise UnavailableError(" ".join(refusal[1].split()))
    if done.returncode:
        said = (done.stdout + done.stderr).strip().splitlines()
        raise DeployccError("\n".join(["The C++ build failed. It needs a C++17 compiler and make.", *said[-25:]]))


def compile_libraries(build: Path, tensorrt_root: Sequence[StrPath] = (), **options: bool | StrPath) -> None:
    """Configure and build in `build`. `options` are CMake variables."""
    roots = tensorrt_root or [*filter(None, os.getenv("TENSORRT_ROOT", "").split(";"))]
    if roots:  # The wheels have TensorRT's libraries but no headers, so they can complete a folder of headers.
        wheels = map(importlib.util.find_spec, ("tensorrt_libs", "tensorrt_rtx_libs", "tensorrt_lean_libs"))
        roots = [Path(root).absolute() for root in roots] + [Path(w.origin).parent for w in wheels if w and w.origin]
    options["TENSORRT_ROOT"] = ";".join(map(str, roots))
    run_cmake("-S", SOURCES, "-B", build, *(f"-D{name}={value}" for name, value in options.items()))
    jobs = os.getenv("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
    run_cmake("--build", build, "--parallel", jobs)


def build_plugins(output: StrPath, *, tensorrt_root: Sequence[StrPath] = (), runtime: bool = False) -> list[Path]:
    """Install the plugin libraries under `output`, and with `runtime` all the rest. Returns the files.

    TensorRT's headers are looked for in `tensorrt_root`, or else in TENSORRT_ROOT, or else on the system.
    """
    with tempfile.TemporaryDirectory() as folder, progress.step("Building the C++ libraries"):
        build = Path(folder)
        options = {"DEPLOYCC_RUNTIME": runtime, "DEPLOYCC_TESTS": False, "DEPLOYCC_REQUIRE_TENSORRT": True}
        compile_libraries(build, tensorrt_root, **options)
        Path(output).mkdir(parents=True, exist_ok=True)
        run_cmake("--install", build, "--prefix", Path(output).absolute())
        return [*map(Path, (build / "install_manifest.txt").read_text().splitlines())]


@contextmanager
def plugin_library(name: str, plugin_dir: StrPath | None) -> Iterator[Path]:
    """One of the plugin libraries: from what `build_plugins` wrote, or else built now. Never from a bundle."""
    if plugin_dir is None:
        with tempfile.TemporaryDirectory() as folder:
            build_plugins(folder)
            yield Path(folder, "lib", name)
        return
    path = Path(plugin_dir, "lib", name)
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give the folder that `deploycc build-plugins` wrote.")
    yield path.absolute()
