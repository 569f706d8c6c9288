import fcntl
import gc
import os
import pickle
import shutil
from pathlib import Path

import onnx
import pytest
from hypothesis import HealthCheck, settings
from PIL import Image

import deploycc
from bench.gpu.cpp_probe import build_tree
from deploycc.engine.plugin_library import PLUGINS
from deploycc.errors import UnavailableError
from deploycc.plans.compile import compilers
from deploycc.plans.interpreter import Interpreter
from tests.support.commands import invoke
from tests.support.datasets import write_scenes
from tests.support.models import MADE_HERE, scene, toy_model

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # As the command line does.


def pytest_configure():
    """Test processes share out the cores. Otherwise ONNX Runtime's threads in one would spin on another's."""
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % len(cores) :: count])


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk all of PyTorch.


@pytest.fixture(scope="session", autouse=True)
def shared_compilers():
    with compilers() as running:
        yield running


@pytest.fixture(scope="session")
def data():
    """Real photos and a trained Mask R-CNN R50."""
    if not os.environ.get("DEPLOYCC_TEST_DATA"):
        pytest.skip("unverified: DEPLOYCC_TEST_DATA is not set")
    return Path(os.environ["DEPLOYCC_TEST_DATA"])


@pytest.fixture(scope="session", autouse=True)
def interpreter():
    """The backend gets this one too, since a new one takes seconds to import PyTorch."""
    with Interpreter() as worker, pytest.MonkeyPatch.context() as patch:
        patch.setattr("deploycc.runtime.backends.interpreter.Interpreter", lambda: worker)
        yield worker


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """`made_once(name, make)` is a folder that `make(folder)` has filled, in whichever test process asked first."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def get(name, make):
        with (root / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (root / f"{name}.done").exists():
                shutil.rmtree(root / name, ignore_errors=True)
                make(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return get


@pytest.fixture(scope="session")
def builtin_bundle(made_once):
    """The bundle of a built-in model, or of one in `MADE_HERE`. Tests must copy one to change it."""
    return lambda name: made_once(
        name, lambda folder: deploycc.export(MADE_HERE[name]() if name in MADE_HERE else name, folder)
    )


@pytest.fixture(scope="session")
def tiny_bundle(builtin_bundle):
    """Tests must not change it; `bundle_copy` is for that."""
    return builtin_bundle("maskrcnn-tiny")


@pytest.fixture
def traced_once(tiny_bundle, monkeypatch):
    """For a test that exports the unchanged maskrcnn-tiny again, and is about something other than tracing."""
    monkeypatch.setattr("deploycc.exporter.bundle.to_onnx", lambda *_: onnx.load(tiny_bundle / "model.onnx"))


@pytest.fixture
def run(monkeypatch, tmp_path):
    """`invoke`, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return invoke


@pytest.fixture
def bundle_copy(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "bundle")


@pytest.fixture(scope="session")
def toy_bundle(made_once):
    """The built-in model at a size that Triton's interpreter runs in seconds, with an FP16 engine."""
    return made_once(
        "toy", lambda folder: deploycc.build_engine(deploycc.export(toy_model(), folder, max_batch=2), sm=[86])
    )


@pytest.fixture
def small_scene(tmp_path):
    """A picture for the interpreter backend, which is slow at pasting masks."""
    Image.fromarray(scene(1, (192, 144))).save(path := tmp_path / "small.png")
    return path


@pytest.fixture(scope="session")
def scenes(made_once):
    """A folder of generated scenes, and their COCO annotations."""
    folder = made_once("scenes", lambda folder: write_scenes(folder, 30))
    return folder / "images", folder / "annotations.json"


@pytest.fixture(scope="session")
def calibrated(tiny_bundle, scenes, made_once):
    """The built-in model calibrated with the defaults, and the report. Tests must not change it."""

    def make(folder):
        report = deploycc.calibrate(shutil.copytree(tiny_bundle, folder / "bundle"), scenes[0])
        (folder / "report").write_bytes(pickle.dumps(report))

    folder = made_once("calibrated", make)
    return folder / "bundle", pickle.loads((folder / "report").read_bytes())


@pytest.fixture(scope="session")
def build():
    """The C++ code, built. It stays in build/, so later runs compile only what has changed."""
    try:
        return build_tree(optimized=False)
    except UnavailableError as error:
        pytest.skip(f"unverified: {error}")


@pytest.fixture(scope="session")
def with_headers(build):
    if not (build / "lib" / PLUGINS).exists():
        pytest.skip("unverified: TENSORRT_ROOT names no TensorRT headers, so the plugin libraries are not built")
    return build
