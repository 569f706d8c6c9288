import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest


@pytest.fixture
def options(tmp_path):
    """For running Python on the unpacked wheel, away from the checkout."""
    root = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, root], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {"deploycc"}
        assert wheel.getinfo("deploycc/builtin/maskrcnn-tiny.safetensors").file_size <= 4_000_000
        sources = {f"deploycc/cpp/{file.relative_to(root / 'plugins')}" for file in root.glob("plugins/**/*.*")}
        assert "deploycc/cpp/CMakeLists.txt" in sources and sources <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "text": True}
    where = subprocess.check_output([sys.executable, "-c", "import deploycc; print(deploycc.__file__)"], **options)
    assert where.startswith(str(tmp_path))
    return options


@pytest.mark.usefixtures("with_headers")
def test_the_cpp_libraries_build_from_the_wheel_alone(options, tmp_path):
    subprocess.run([sys.executable, "-m", "deploycc", "build-plugins"], check=True, **options)
    built = {file.name for file in (tmp_path / "deploycc-cpp/lib").iterdir()}
    assert built == {"libdeploycc_plugins.so", "libdeploycc_register.so"}


def test_the_demo_runs_from_the_wheel_alone(options, tmp_path):
    said = subprocess.check_output([sys.executable, "-m", "deploycc", "demo", "-o", "out"], **options)
    assert said.count("matches the source model") == 2 and "vs eager" in said
    assert "Needs a GPU" in said or "tensorrt fp16" in said
    assert (tmp_path / "out/maskrcnn-tiny/fp16.engine").stat().st_size > 1_000_000
    assert len([*(tmp_path / "out/overlays").iterdir()]) == 4
    confident = [r for r in json.loads((tmp_path / "out/detections.json").read_text()) if r["score"] > 0.5]
    assert len(confident) == 28  # Seven shapes in each picture.
