import json
import subprocess
import sys

import pytest

from bench import gpu_suite
from deploycc.cuda import find_gpu
from tests.plugins.fixtures import build  # noqa: F401

no_gpu = pytest.mark.skipif(bool(find_gpu()), reason="a real GPU is present")


@no_gpu
@pytest.mark.parametrize("stage", gpu_suite.STAGES)
def test_stage_runs_at_toy_size_on_the_simulated_gpu(stage, tmp_path, request):
    output, simulation = tmp_path / "gpu.json", "tests.support.simulated_gpu"
    if stage.startswith("cpp"):
        request.getfixturevalue("build")
        simulation = "tests.plugins.simulation"
    passed = gpu_suite.run_suite(output, {stage: 900}, toy=True, entry=f"{simulation}:run_stage")
    result = json.loads(output.read_text())["stages"][stage]
    assert passed, result
    assert result["findings"]


def unlucky_stage(name, *_, progress):
    import os
    import time

    progress(json.dumps(["before", 1]))
    {"crashes": os.abort, "hangs": lambda: time.sleep(60), "works": lambda: None}[name]()


def test_stages_fail_independently_and_keep_their_findings(tmp_path):
    output = tmp_path / "gpu.json"
    entry = "tests.bench.test_gpu_suite:unlucky_stage"
    assert not gpu_suite.run_suite(output, {"hangs": 5, "crashes": 60, "works": 60}, entry=entry)
    hangs, crashes, works = json.loads(output.read_text())["stages"].values()
    assert hangs["error"] == "Out of time."
    assert "crashed" in crashes["error"] and crashes["findings"] == {"before": 1}
    assert works["passed"]


def test_budget_leaves_a_margin_in_ten_minutes():
    assert sum(gpu_suite.STAGES.values()) < 9.5 * 60


@pytest.mark.skipif(not find_gpu(), reason="unverified: no GPU, so no compiled kernel or engine has run")
def test_gpu_suite_passes(tmp_path):
    subprocess.run([sys.executable, "-m", "bench.gpu_suite", "--json", tmp_path / "gpu.json"], check=True)
