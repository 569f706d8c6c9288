import json
import shutil
import subprocess
import sys

import pytest

from bench import gpu_suite
from bench.gpu import cpp_probe, inspector, targets
from deploycc.cuda import find_gpu
from tests.bench import simulation
from tests.plugins import simulation as cpp_simulation
from tests.support.simulate import no_gpu, simulate

MEASURES = {
    "kernel_timings": ["mask_nms_over_matrix_nms"],
    "timings": ["plugins_ms", *(name for name in targets.AT_LEAST if name.endswith("torchvision"))],
    "engine_timings": ["fp16_over_eager", "int8_over_fp16", "fp16_reformatted_levels", "int8_reformatted_levels"],
    "baselines": ["fp16_over_fastest_pytorch"],
}


def findings_of(stage, folder, build):
    if build:
        cpp_simulation.install(build, folder)
        cpp_probe.run_example = cpp_simulation.run_example
    else:
        simulation.install(folder)
    lines = []
    gpu_suite.run_stage(stage, folder, {"toy": True}, lines.append)
    return dict(map(json.loads, lines))


@no_gpu
@pytest.mark.parametrize("stage", [name for name in gpu_suite.STAGES if name != "families"])  # See tests/families.
def test_stage_runs_at_toy_size_on_the_simulated_gpu(stage, tmp_path, request):
    if stage.startswith(("engine", "baselines", "cpp_example")):  # A stage that finds a bundle does not export one.
        shutil.copytree(request.getfixturevalue("toy_bundle"), tmp_path / "bundle")
    findings = simulate(findings_of, stage, tmp_path, stage.startswith("cpp") and request.getfixturevalue("build"))
    summary = targets.summary({stage: {"findings": findings}})
    measured = {name for name, target in summary.items() if target["verdict"] != "not measured"}
    assert findings and measured == set(MEASURES.get(stage, ()))


def test_some_stage_measures_each_target():
    assert sorted(name for names in MEASURES.values() for name in names) == sorted(targets.AT_LEAST | targets.AT_MOST)
    summary = targets.summary({"one": {"findings": {"plugins_ms": 0.31, "int8_over_fp16": 1.3}}})
    verdicts = [summary[name]["verdict"] for name in ("plugins_ms", "int8_over_fp16", "fp16_over_eager")]
    assert verdicts == ["missed", "met", "not measured"]


def test_a_level_that_is_only_moved_on_its_way_into_roi_align_is_found():
    makers = {"conv": "CaskConvolution", "copy": "Reformat", "__myl_TranMove_0x1": "kgen", "__myl_AddTran_0x2": "kgen"}
    layers = [
        {"Name": name, "LayerType": kind, "Inputs": [], "Outputs": [{"Name": name}]} for name, kind in makers.items()
    ]
    inputs = [{"Name": name} for name in ("rois", "index", *makers)]
    pool = {"Name": "PyramidRoiAlign_7", "LayerType": "PluginV3", "Inputs": inputs, "Outputs": []}
    assert [level["reformatted"] for level in inspector.pyramid_levels([*layers, pool])] == [False, True, True, False]
    for blind in (layers, [*makers]):
        with pytest.raises(AssertionError):
            inspector.pyramid_levels(blind)


def test_stages_fail_independently_and_keep_their_findings(tmp_path):
    output = tmp_path / "gpu.json"
    entry = "tests.bench.unlucky:run_stage"
    assert not gpu_suite.run_suite(output, {"hangs": 2, "crashes": 60, "works": 60}, entry=entry)
    hangs, crashes, works = json.loads(output.read_text())["stages"].values()
    assert hangs["error"] == "Out of time."
    assert "crashed" in crashes["error"] and crashes["findings"] == {"plugins_ms": 0.1}
    assert works["passed"] and json.loads(output.read_text())["targets"]["plugins_ms"]["verdict"] == "met"
    assert gpu_suite.run_suite(output, {"works": 60}, entry=entry)
    assert [*json.loads(output.read_text())["stages"]] == ["hangs", "crashes", "works"]
    assert gpu_suite.run_suite(output, {"works": 60}, entry=entry, checkpoint=tmp_path / "other.pth")
    assert [*json.loads(output.read_text())["stages"]] == ["works"]


@pytest.mark.skipif(not find_gpu(), reason="unverified: no GPU, so no compiled kernel or engine has run")
def test_gpu_suite_passes(tmp_path):
    subprocess.run([sys.executable, "-m", "bench.gpu_suite", "--json", tmp_path / "gpu.json"], check=True)
