"""The C++ and Python executors ask the same of a recording driver, for every op and every plan around an engine."""

import ctypes
import inspect
import itertools
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p
from typing import get_args

import numpy as np
import pytest

from bench.gpu.cpp_probe import Probe
from deploycc.bundle.manifest import Form, Resampler
from deploycc.cuda import Stream, require_gpu
from deploycc.engine.plugin_library import PLUGINS
from deploycc.forms.plans import paste_parameters, paste_plan, place_plan
from deploycc.ops import Op, PluginOp
from deploycc.ops.resize_pad import resize_parameters, resize_plan
from deploycc.plans.launcher import Launcher
from tests.plugins import simulation
from tests.plugins.simulation import mock_compiled
from tests.support.simulate import no_gpu, simulate
from tests.support.simulated_gpu import HANDLE, OUT, api

pytestmark = no_gpu
ARCHITECTURES = (75, 80, 89, 90)  # The simulated GPU is sm 86, so both must choose 80.
STREAM, WORKSPACE = 0x7F00_0000_0040, 0x7E00_0000_0000


def op_cases():
    import torch

    from bench import cases
    from deploycc.ops.panoptic_merge import PanopticMerge

    for (batch, canvas, n), dtype in zip(
        [(1, (32, 32), 1), (2, (96, 160), 37), (3, (416, 224), 1100)],
        [torch.float32, torch.float16, torch.float16],
        strict=True,
    ):
        common, small = {"batch": batch, "dtype": dtype}, (canvas[0] // 8, canvas[1] // 8)
        pooling = cases.roi_align_case(0, rois=n, channels=20, canvas=canvas, size=(7, 7), **common)
        yield from (pooling, cases.as_int8(pooling))
        yield cases.proposals_case(0, canvas=canvas, pre_nms_top_k=n, post_nms_top_k=n, **common)
        yield cases.box_nms_case(0, rois=n, classes=5, **common)
        yield cases.top_k_case(0, lengths=(100 * n, 7), k=n, batch=batch)
        yield cases.class_nms_case(0, rows=n, classes=4, batch=batch)
        yield cases.keypoints_case(0, rows=n, joints=3, side=8, canvas=canvas, dtype=dtype)
        yield cases.onnx_nms_case(0, rows=n, classes=4, batch=batch)
        for kind in ("given", "product", "dynamic", "levels"):
            yield cases.mask_nms_case(0, kind, grids=(5, 4, 3), size=small, classes=3, **common)
        thresholds = {"class_threshold": 0.7, "pixel_threshold": 0.4, "thing_area": 0, "stuff_area": 0}
        logits = [torch.zeros(batch, 16, 5, dtype=dtype), torch.zeros(batch, *small, 16, dtype=dtype)]
        yield cases.Case(PanopticMerge(things=2, stride=4, **thresholds), logits)


@pytest.fixture(scope="module")
def op_jobs():
    """Plans, each with the sizes to launch it at."""
    from bench.gpu.plans import plan_for

    plans = [(plan_for(*case), [tuple(tensor.shape) for tensor in case.inputs]) for case in op_cases()]
    ours = (kind for kind in Op._kinds.values() if kind.__module__.startswith("deploycc."))
    ops = {kind.__name__ for kind in ours if issubclass(kind, PluginOp) and not inspect.isabstract(kind)}
    assert {plan.op for plan, _ in plans} == ops - {"StoredOp"}, "an op has no case here"
    return [(mock_compiled(plan, ARCHITECTURES), plan.bind(shapes)) for plan, shapes in plans]


def runtime_jobs():
    from bench.cases import form_case

    for source, size, canvas, count in [((5, 9), (20, 36), (32, 64), 0), ((3000, 4001), (800, 1066), (800, 1088), 9)]:
        sizes = resize_parameters(np.empty((*source, 0)), size, canvas)
        for plan in map(resize_plan, get_args(Resampler)):
            yield plan, plan.bind([(source[0], 3 * source[1] + 5)]) | sizes
        for name in (*get_args(Form), "sampled_masks"):
            form, _ = form_case(0, name, k=10, count=0, size=(8, 8))
            sizes = paste_parameters(size, source) | {"count": count, "crop_bytes": count * 123_456}
            for plan in [place_plan(form), *([paste_plan(form)] if form.has_masks else [])]:
                shapes = [form.spec(canvas).shape if slot.name == form.output else slot.shape for slot in plan.inputs]
                yield plan, plan.bind(shapes) | sizes


class Recorder(simulation.Driver):
    """A kernel is recorded as its cubin and its entry, so the two executors' handles need not agree."""

    def __init__(self):
        super().__init__()
        self.launches, self.limits = [], {}

    @api(OUT, c_void_p)
    def cuModuleLoadData(self, out, image):
        self.new(out, ctypes.string_at(image + 64))

    @api(OUT, HANDLE, c_char_p)
    def cuModuleGetFunction(self, out, module, name):
        self.new(out, (self.objects[module], name))

    @api(HANDLE, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        self.limits[function] = attribute, value

    @api(HANDLE, *[c_uint] * 7, HANDLE, POINTER(c_void_p), c_void_p)
    def cuLaunchKernel(self, function, *rest):
        *geometry, stream, parameters, extra = rest
        count = self.parameters[self.objects[function][1].decode()]
        arguments = b"".join(ctypes.string_at(parameters[at], 8) for at in range(count))
        self.launches.append((self.objects[function], self.limits.get(function), geometry, stream, arguments, extra))


def recorded(jobs, launch_in_cpp):
    """The launches of each executor."""
    driver, python, cpp = simulation.install_driver(Recorder), [], []
    with Stream(require_gpu()).active():
        for plan, sizes in jobs:
            driver.parameters = {image.entry: image.parameters for k in plan.kernels for image in k.images.values()}
            addresses = [0x7D00_0000_0000 + (at << 32) for at in range(len(plan.inputs + plan.outputs))]
            for variant in plan.variants:
                driver.launches = python
                Launcher(plan).launch(addresses, sizes, STREAM, WORKSPACE, variant)
                driver.launches = cpp
                launch_in_cpp(plan, addresses, sizes, STREAM, WORKSPACE, variant)
    return python, cpp


def by_the_executor(build, jobs):
    return recorded(jobs, Probe(build).launch)


def by_the_plugin(build, jobs):
    import tensorrt_rtx as trt

    probe = Probe(build)

    def launch(plan, addresses, sizes, stream, workspace, variant):
        described = []
        for slot, layout in zip(plan.inputs + plan.outputs, variant.layouts, strict=True):
            kinds = getattr(trt, slot.dtype), getattr(trt.TensorFormat, layout.upper())
            described += [*map(int, kinds), len(slot.shape), *slot.dims(sizes)]
        library, data = bytes(build / "lib" / PLUGINS), plan.model_dump_json().encode()
        tensors = (c_int * len(described))(*described), len(plan.inputs), len(plan.outputs)
        pointers = (HANDLE * len(addresses))(*addresses), HANDLE(workspace), HANDLE(stream)
        probe.call("enqueue", library, data, *tensors, *pointers)

    return recorded(jobs, launch)


def assert_identical(python, cpp, jobs):
    assert len(python) > len(jobs) and all(cubin.startswith(b"80 ") for (cubin, _), *_ in python)
    assert {limit for _, limit, *_ in python} == {None, (8, 65536 + 80)}
    for ours, theirs in itertools.zip_longest(cpp, python):
        assert ours == theirs


def test_the_executors_issue_identical_launches(build, op_jobs):
    jobs = op_jobs + [(mock_compiled(plan, ARCHITECTURES), sizes) for plan, sizes in runtime_jobs()]
    assert_identical(*simulate(by_the_executor, build, jobs), jobs)


def test_the_plugin_library_issues_them_too(with_headers, op_jobs):
    assert_identical(*simulate(by_the_plugin, with_headers, op_jobs), op_jobs)
