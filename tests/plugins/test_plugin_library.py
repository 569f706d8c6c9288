"""The plugin libraries in the real TensorRT-RTX and lean runtime, and the commands that make and use them."""

import ctypes
import importlib
import re
import shutil
import subprocess
from functools import partial

import numpy as np
import onnx
import pytest

import deploycc
from deploycc import builtin
from deploycc.bundle.store import Bundle
from deploycc.engine import plugin_library
from deploycc.engine.plugin_library import PLUGINS, REGISTER
from deploycc.plans.schema import PLUGIN_NAME
from deploycc.runtime.backends.tensorrt import choose_engine
from deploycc.worker import Worker
from tests.support.commands import output_of


@pytest.mark.parametrize("model", [*builtin.MODELS, "fcos"])
def test_tensorrt_rtx_builds_every_family_with_the_cpp_library(with_headers, builtin_bundle, model, tmp_path):
    bundle = shutil.copytree(builtin_bundle(model), tmp_path / "bundle")
    engine = deploycc.build_engine(bundle, sm=[86], plugin_dir=with_headers).read_bytes()
    nodes = [node for node in onnx.load(bundle / "fp16.onnx").graph.node if node.op_type == PLUGIN_NAME]
    assert len(nodes) == Bundle.open(bundle).manifest.engines["fp16"].plugins > 0
    for node in nodes:
        assert next(item.t.raw_data for item in node.attribute if item.name == "plan") in engine


def test_an_embedded_library_goes_in_an_engine_of_its_own_that_python_never_loads(with_headers, toy_bundle, tmp_path):
    bundle = shutil.copytree(toy_bundle, tmp_path / "bundle")
    said = output_of("build-engine", bundle, "--sm", 86, "--embed-plugins", "--plugin-dir", with_headers)
    assert "executable code" in said
    library = (with_headers / "lib" / PLUGINS).read_bytes()
    assert library in (bundle / "fp16-embedded.engine").read_bytes()
    assert (bundle / "fp16.engine").read_bytes() == (toy_bundle / "fp16.engine").read_bytes()
    opened = Bundle.open(bundle)
    del opened.manifest.engines["fp16"]
    with pytest.raises(deploycc.InputError, match="no such engine"):
        choose_engine(opened, None, None)


def made_by_the_lean_runtime(library, plans):
    import tensorrt_lean as trt

    registry, made = trt.get_plugin_registry(), []
    assert trt.__version__.startswith("11.") and registry.load_library(str(library))
    for plan in plans:
        data = np.frombuffer(plan, np.int8)
        fields = trt.PluginFieldCollection([trt.PluginField("plan", data, trt.PluginFieldType.INT8)])
        plugin = registry.get_creator(PLUGIN_NAME, "1", "deploycc").create_plugin(
            "a", fields, trt.TensorRTPhase.RUNTIME
        )
        core = plugin and plugin.get_capability_interface(trt.PluginCapabilityType.CORE)
        made.append(core and (core.plugin_namespace, core.plugin_name, core.plugin_version))
    return made


def test_tensorrt_11s_lean_runtime_loads_the_library_and_makes_plugins(with_headers, toy_bundle):
    nodes = onnx.load(toy_bundle / "fp16.onnx").graph.node
    plans = [item.t.raw_data for node in nodes for item in node.attribute if item.name == "plan"]
    with Worker("TensorRT", {}) as worker:
        made = worker.call(f"{__name__}:made_by_the_lean_runtime", with_headers / "lib" / PLUGINS, [*plans, b"{}"])
    assert made == [("deploycc", "LaunchPlan", "1")] * 4 + [None]


def creators_after_dlopen(module, library):
    registry = importlib.import_module(module).get_plugin_registry()
    before = registry.get_creator(PLUGIN_NAME, "1", "deploycc")
    ctypes.CDLL(str(library))
    return before is not None, registry.get_creator(PLUGIN_NAME, "1", "deploycc") is not None


def test_the_small_library_registers_itself_or_says_why_not(with_headers):
    library, (module,) = with_headers / "lib" / REGISTER, [*with_headers.glob("lib/libdeploycc_tensorrt*.so")] or [None]
    if module is None:
        pytest.skip("unverified: no library of the headers' TensorRT is installed")
    needed = subprocess.check_output(["ldd", module], text=True)
    name = {"libnvinfer": "tensorrt", "libnvinfer_lean": "tensorrt_lean", "libtensorrt_rtx": "tensorrt_rtx"}[
        re.search(r"(libnvinfer\w*|libtensorrt_rtx)\.so\.\d+ => /", needed)[1]
    ]
    with Worker("TensorRT", {}) as worker:
        assert worker.call(f"{__name__}:creators_after_dlopen", name, library) == (False, True)
    alone = subprocess.run(["true"], env={"LD_PRELOAD": str(library)}, capture_output=True, text=True, check=True)
    assert "build-plugins" in alone.stderr or "libnvinfer" in subprocess.getoutput("ldconfig -p")


def test_the_plugin_libraries_link_nothing_of_nvidias_and_export_only_their_entries(with_headers):
    for name, exports in ((PLUGINS, {"getCreators", "setLoggerFinder"}), (REGISTER, set())):
        library = with_headers / "lib" / name
        symbols = subprocess.check_output(["nm", "-D", "--defined-only", "--format=posix", library], text=True)
        assert {line.split()[0] for line in symbols.splitlines()} == exports
        assert not re.search("nvinfer|tensorrt|cuda|crypto", subprocess.check_output(["ldd", library], text=True))


def test_what_is_missing_is_named_and_the_bundle_is_left_alone(build, toy_bundle, tmp_path, monkeypatch):
    bundle = shutil.copytree(toy_bundle, tmp_path / "bundle")
    (tmp_path / "lib").mkdir()
    refusal = partial(output_of, status=2)
    assert "has no NvInferRuntime.h" in refusal("build-plugins", "-o", tmp_path / "out", "--tensorrt-root", tmp_path)
    assert "Leave out --no-plugins" in refusal("build-engine", bundle, "--embed-plugins", "--no-plugins")
    assert "build-plugins` wrote" in refusal("build-engine", bundle, "--plugin-dir", tmp_path)
    (tmp_path / "lib" / PLUGINS).write_text("no library")
    assert "cannot load" in refusal("build-engine", bundle, "--sm", 86, "--plugin-dir", tmp_path)
    monkeypatch.setattr(plugin_library.shutil, "which", lambda *_, **__: None)
    assert "pip install cmake" in refusal("build-engine", bundle, "--embed-plugins")
    assert Bundle.open(bundle).manifest == Bundle.open(toy_bundle).manifest and not (tmp_path / "out").exists()
