"""The C++ code's own tests, and the readers on what Python really writes."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from deploycc.bundle.manifest import Preprocess
from deploycc.bundle.store import Bundle, write_manifest
from deploycc.engine.plugin_library import SOURCES
from tests.plugins.simulation import with_mock_engine

NATIVE = Path(__file__).with_name("native")


@pytest.mark.parametrize("name", ["readers", "find_package", "plugin"])
def test_ctest(name, request):
    build = request.getfixturevalue("with_headers" if name == "plugin" else "build")
    subprocess.run(["ctest", "--test-dir", build, "-R", name, "--no-tests=error", "--output-on-failure"], check=True)


def geometry(build, bundle, sizes):
    """By the readers, under the sanitizers."""
    lines = "\n".join(f"{height} {width}" for height, width in sizes)
    said = subprocess.check_output([build / "tests/test_readers", bundle], input=lines, text=True)
    return [tuple(map(int, line.split())) for line in said.splitlines()]


def test_the_readers_take_a_real_bundle_with_real_kernels(build, toy_bundle):
    assert geometry(build, toy_bundle, [(480, 640)]) == [(96, 128, 96, 128)]


@pytest.mark.parametrize("rounding", get_args(Preprocess.model_fields["rounding"].annotation))
def test_images_are_resized_to_the_sizes_that_python_gives(build, tiny_bundle, tmp_path, rounding):
    bundle = Bundle.open(with_mock_engine(tiny_bundle, tmp_path / "bundle"))
    sizes = np.random.default_rng(0).integers(1, 3000, (5000, 2)).tolist()
    for settings in ({}, {"min_size": 641, "max_size": 641, "pad_multiple": 641}, {"fixed_size": (300, 500)}):
        rule = Preprocess(**{"min_size": 800, "max_size": 1333, "pad_multiple": 32, "rounding": rounding} | settings)
        write_manifest(bundle.folder, bundle.manifest.model_copy(update={"preprocess": rule}))
        expected = [(*rule.resized(size), *rule.canvas(rule.resized(size))) for size in sizes]
        assert geometry(build, bundle.folder, sizes) == expected


def test_the_driver_is_declared_as_nvidias_headers_declare_it(build, tmp_path):
    headers = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
    ours, theirs = (SOURCES / "src/plans/driver.h").read_text(), (headers / "cudaTypedefs.h").read_text()
    version, lines = int(re.search(r"kApiVersion = (\d+)", ours)[1]), []
    for name, parameters in re.findall(r"X\((cu\w+), (.*?)\)", ours.replace("\\\n", "")):
        newest = max(each for each in map(int, re.findall(rf"PFN_{name}_v(\d+)\)", theirs)) if each <= version)
        lines.append(f"AGREE(PFN_{name}_v{newest}, {parameters})")
    assert len(lines) == ours.count("X(cu")
    (tmp_path / "functions.h").write_text("\n".join(lines))
    folders = [f"-I{folder}" for folder in (headers, SOURCES / "src", tmp_path)]
    subprocess.run(["c++", "-std=c++17", "-fsyntax-only", *folders, NATIVE / "driver_abi.cpp"], check=True)


def test_the_manual_shows_the_program_that_is_built():
    program = (NATIVE / "consumer/main.cpp").read_text().split("\n", 1)[1]
    assert program in (SOURCES.parent / "docs/cpp.md").read_text()
