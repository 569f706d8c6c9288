import gc
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import deploycc
from bench.cpu_targets import targets
from deploycc import machine
from deploycc.benchmark import baselines, rows, timing
from deploycc.benchmark.image_job import ImageJob
from deploycc.benchmark.memory import HostMeter
from deploycc.benchmark.page import page
from deploycc.benchmark.report import Report
from deploycc.benchmark.run import bench
from deploycc.bundle.store import open_bundle
from deploycc.cli.options import open_source
from deploycc.plans import interpreter
from deploycc.runtime.backends.interpreter import PluginGraph
from deploycc.runtime.backends.tensorrt import TensorRtBackend
from tests.support import simulated_timing
from tests.support.commands import output_of
from tests.support.models import SCENES, scene
from tests.support.simulate import no_gpu, simulate


def run(*arguments, status=0):
    return output_of("bench", "--seconds", 0, *arguments, status=status)


@pytest.fixture(scope="module")
def full(tiny_bundle, tmp_path_factory):
    """All but the baselines that compile: the terminal's text, the JSON and the page."""
    folder = tmp_path_factory.mktemp("bench")
    chosen = (f"--baseline={name}" for name in ("channels-last", "half", "cuda-graphs", "onnx"))
    files = ("--json", folder / "json", "--html", folder / "html")
    # At this size, torchvision's export resizes to a pixel less than eager does.
    Image.fromarray(scene(1, (479, 378))).save(photo := folder / "photo.png")
    text = run(tiny_bundle, "--images", photo, "--batch", 1, "--batch", 2, *chosen, *files)
    return text, (folder / "json").read_text(), (folder / "html").read_text()


def test_each_row_is_checked_and_timed_or_says_why_not(full):
    text, report = full[0], json.loads(full[1])
    half = [("channels-last", "bf16")] * machine.has_bf16()
    theirs = [("eager", "fp32"), ("channels-last", "fp32"), *half, ("stock ONNX export", "fp32")]
    names = [(row["backend"], row["precision"]) for row in report["rows"]]
    assert names == [*theirs, ("onnxruntime", "fp32"), ("torch", "fp32")]
    for row in report["rows"]:
        assert row["check"]["verdict"] == "match" and row["peak_memory_mib"] >= 0
        assert 0 < row["p50_ms"] <= row["p90_ms"] <= row["p99_ms"] and row["engine"]["p50_ms"] > 0
        assert [*row["throughput"]] == (["1"] if "stock" in row["backend"] else ["1", "2"])
        assert row["speedup"] == pytest.approx(report["rows"][0]["p50_ms"] / row["p50_ms"])
    assert max(row["speedup_over_best"] for row in report["rows"] if row["baseline"]) == 1
    assert report["hardware"]["cores"] and report["versions"]["torch"]
    for reason in ("tensorrt was not timed", "CUDA graphs need a GPU", "Few CPUs have FP16", "deploycc calibrate"):
        assert reason in text


def test_the_profile_names_each_stage_and_op_in_order(full):
    profile = Report.model_validate_json(full[1]).row("onnxruntime").profile
    stages = {stage.name: stage for stage in profile.stages}
    inside = ["backbone", "RPN head", "Proposals", "PyramidRoiAlign 1", "box head", "BoxNms", "PyramidRoiAlign 2"]
    assert [*stages][:9] == ["resizing", "normalisation", *inside] and [*stages][-2:] == ["pasting", "full-size masks"]
    for stage in stages.values():
        assert stage.kind == "dense" or not any("Conv" in operator for operator in stage.operators), stage
    assert profile.plugins_ms > 0 and 0 < profile.outside_dense_share < 1


def test_the_page_has_charts_loads_nothing_and_keeps_names_as_text(full):
    name = '</title><script src="//x">&amp;'
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, pairs: tags.append((tag, dict(pairs))), texts.append
    parser.feed(page(Report.model_validate_json(full[1]).model_copy(update={"model": name})))
    assert f"deploycc bench: {name}" in texts
    assert not any(tag in ("script", "link") or {"src", "href"} & pairs.keys() for tag, pairs in tags)
    assert full[2].count('class="bar ours"') >= 6 and "PyramidRoiAlign 2" in full[2]


def test_it_says_when_int8_loses(full):
    report = Report.model_validate_json(full[1])

    def notes(gain):
        fp32 = report.row("onnxruntime")
        int8 = fp32.model_copy(update={"precision": "int8", "speedup": gain * fp32.speedup})
        return " ".join(report.model_copy(update={"rows": (fp32, int8)}).notes())

    assert "no faster than fp32" in notes(0.9) and "no faster" not in notes(1.1)


def test_a_wrong_or_broken_row_is_not_timed(toy_bundle, monkeypatch, tmp_path):
    tuned, of_bundle = baselines.tuned, ImageJob.of_bundle

    def breaking(source, tuning, on_gpu):
        if tuning.compiled:
            raise RuntimeError("no C++ compiler")
        return tuned(source, tuning, on_gpu)

    def mirrored(job, loaded):
        calls = of_bundle(job, loaded)
        results = calls.results
        calls.results = lambda pixels: results(pixels[:, ::-1])
        return calls

    monkeypatch.setattr(baselines, "tuned", breaking)
    monkeypatch.setattr(ImageJob, "of_bundle", mirrored)
    options = ("--backend", "onnxruntime", "--baseline", "compile", "--quick", "--json", tmp_path / "json")
    text = run(toy_bundle, "--images", SCENES[0], *options, status=1)
    assert "onnxruntime fp32 was not timed. It does not match" in text and "It fails: no C++ compiler" in text
    assert [row["backend"] for row in json.loads((tmp_path / "json").read_text())["rows"]] == ["eager"]


def test_what_cannot_be_done_is_refused(toy_bundle):
    assert "batches of 1 to 2" in run(toy_bundle, "--batch", 3, status=2)
    options = ("--images", SCENES[0], "--backend", "onnxruntime", "--precision", "int8")
    assert "deploycc calibrate" in run(toy_bundle, *options, status=2)


def test_only_dense_parts_are_compiled_each_with_its_own_cache(toy_bundle, monkeypatch):
    source, compiled = open_source(toy_bundle, None, None), []
    monkeypatch.setattr(torch, "compile", lambda function, mode: compiled.append(function.__code__) or function)
    copy = baselines.tuned(source, baselines.TUNINGS["compile"], on_gpu=False)
    names = {name for name, part in copy.module.named_modules() if name and "forward" in vars(part)}
    heads = {f"roi_heads.{kind}_{part}" for kind in ("box", "mask") for part in ("head", "predictor")}
    assert names == {"backbone", "rpn.head", *heads} and len(set(compiled)) == len(names)
    assert not any("forward" in vars(part) for part in source.module.modules())


def test_a_model_without_masks(builtin_bundle):
    bundle = builtin_bundle("fcos")
    source = open_source(bundle, None, None)
    report = bench(open_bundle(bundle), source, SCENES[0], backend="onnxruntime", baselines=(), batches=[1], seconds=0)
    assert report.job.startswith("Pixels to boxes") and report.rows[1].check.verdict == "match"
    assert [stage.name for stage in report.rows[1].profile.stages if stage.kind == "dense"] == ["backbone", "heads"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_raw_tensors(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3)).eval()
    torch.onnx.export(model, (torch.zeros(1, 3, 8, 8),), tmp_path / "model.onnx", dynamo=False, input_names=["x"])
    text = run(deploycc.export(tmp_path / "model.onnx", tmp_path / "onnx"), "--quick")
    assert "vs source" in text and "PyTorch cannot run" in text

    bundle = deploycc.export(model, tmp_path / "module", inputs={"x": "1..2,3,8,8"})
    chosen = {"baselines": ("half", "onnx"), "seconds": 0}
    report = bench(open_bundle(bundle), open_source(bundle, None, None), **chosen)
    assert len(report.rows) == 3 + machine.has_bf16() and report.row("onnxruntime").profile.stages[0].name == "layers"
    assert all(row.check.verdict == "match" and [*row.throughput] == [1, 2] for row in report.rows)


def test_rows_take_turns_after_a_round_to_warm_up():
    calls = []
    measures = {name: lambda item, name=name: calls.append(name) or len(calls) * item for name in "ab"}
    times = timing.take_turns(measures, [1, 100], 0)
    assert [sorted(calls[at : at + 2]) for at in range(0, 8, 2)] == [["a", "b"]] * 4
    assert sorted([*times["a"], *times["b"]]) == [5, 6, 700, 800]
    assert timing.speedup(np.array([2.0, 200]), np.array([1.0, 100] * 3)) == 2


def test_peak_memory_counts_what_a_row_holds_and_what_it_borrows():
    meter, other, held = HostMeter(), np.ones(50 << 20, np.uint8), [np.ones(40 << 20, np.uint8)]
    meter.watch(lambda: np.ones(60 << 20, np.uint8))
    with meter.count_freed():
        held.clear()
    assert meter.mib == pytest.approx(100, abs=5) and other.all()


def on_the_simulated_gpu(bundle):
    reformat = "Reformatting CopyNode for Input Tensor 2 to PyramidRoiAlign_14"
    layers = [("__myl_Fc_myl0_3", 4), ("Proposals_11", 1), (reformat, 2), ("PyramidRoiAlign_14", 1)]
    driver, source = simulated_timing.install(bundle, layers), open_source(bundle, None, None)
    # Interpreting takes seconds. There is one picture, so after the first time the buffers are right already.
    results, walk, detect = [], PluginGraph.run, TensorRtBackend.detect
    PluginGraph.run = lambda *given: (results or results.append(walk(*given)) or results)[0]

    def detect_and_stop_interpreting(*given):
        found = detect(*given)
        interpreter.interpret_kernel = lambda *_: None
        return found

    TensorRtBackend.detect = detect_and_stop_interpreting
    queued, clock = [], rows.EventClock.__call__
    rows.EventClock.__call__ = lambda *given: (clock(*given), queued.extend(*driver.queues.values()))[0]
    report = bench(open_bundle(bundle), source, SCENES[0], backend="tensorrt", baselines=(), batches=[1], seconds=0)
    gc.collect()
    assert not queued and not driver.memory and not driver.queues
    return report, reformat


@no_gpu
def test_an_engine_is_timed_by_events_and_by_layer(toy_bundle, tmp_path):
    report, reformat = simulate(on_the_simulated_gpu, shutil.copytree(toy_bundle, tmp_path / "bundle"))
    row = report.row("tensorrt", "fp16")
    assert row.check.verdict == "match" and row.device == "Simulated GPU" and row.peak_memory_mib > 8
    assert row.engine.p50_ms > 0 and row.throughput[1] > 0
    assert (row.profile.plugins_ms, row.profile.reformats_into_plugins) == (2, (reformat,))
    assert "--no-plugins" in next(each.reason for each in report.skipped if each.backend == "tensorrt (no plugins)")


def test_the_cpu_targets_are_ratios_within_one_run(full):
    report = Report.model_validate_json(full[1])
    profile = report.row("onnxruntime").profile.model_copy(update={"outside_dense_share": 0.2})
    gains = {"onnxruntime": {"speedup": 2, "profile": profile}, "stock ONNX export": {"speedup": 2.5}}
    report = report.model_copy(update={"rows": [row.model_copy(update=gains.get(row.backend)) for row in report.rows]})
    found = [(each["measured"], each.get("met")) for each in targets(report)]
    assert found == [(2, True), (0.8, False), (None, None), (None, None), (2.5, None), (0.2, False)]
