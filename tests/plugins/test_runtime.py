"""The C++ runtime library on the simulated GPU."""

import ctypes
import shutil
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_bool, c_float, c_int, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest

import deploycc
from bench.gpu.cpp_probe import Probe
from deploycc.bundle.manifest import Postprocess
from deploycc.bundle.store import Bundle, write_manifest
from tests.plugins import simulation
from tests.plugins.simulation import with_mock_engine
from tests.support.models import assert_identical, assert_matches, scene
from tests.support.simulate import no_gpu, simulate
from tests.support.simulated_gpu import view

pytestmark = no_gpu
EMIT = ctypes.CFUNCTYPE(None, c_size_t, POINTER(c_float), POINTER(c_int), c_void_p, c_size_t)


class Image(ctypes.Structure):
    _fields_ = (
        ("pixels", c_void_p),
        ("width", c_int),
        ("height", c_int),
        ("row_bytes", c_size_t),
        ("bgr", c_int),
        ("on_device", c_int),
    )

    @classmethod
    def of(cls, array, **changes):
        image = cls(array.ctypes.data, array.shape[1], array.shape[0], array.strides[0])
        image.array = array
        for name, value in changes.items():
            setattr(image, name, value)
        return image


class Runtime:
    def __init__(self, build, bundle, device=0):
        self.probe, self.model = Probe(build), c_void_p()
        self.probe.call("open_model", bytes(bundle), device, byref(self.model))

    def context(self, stream=0, graphs=True):
        context = c_void_p()
        self.probe.call("open_context", self.model, c_uint64(stream), c_bool(graphs), byref(context))
        return context

    def detect(self, context, *images):
        images = [image if isinstance(image, Image) else Image.of(image) for image in images]
        rows = [[] for _ in images]

        def emit(at, reals, integers, crop, row_bytes):
            x1, y1, x2, y2 = integers[1:5]
            pixels = view(crop, (y2 - y1, row_bytes), np.bool_)[:, : x2 - x1].copy()
            rows[at].append((reals[:4], reals[4], integers[0], integers[1:5], pixels))

        self.probe.call("detect", context, (Image * len(images))(*images), c_size_t(len(images)), EMIT(emit))
        results = []
        for image, found in zip(images, rows, strict=True):
            columns = (np.array([row[at] for row in found]) for at in range(4))
            results.append(deploycc.Detections(*columns, [row[4] for row in found], (image.height, image.width)))
        return results


def batches_threads_and_graphs(build, bundle):
    driver, engine = simulation.install(build, bundle)
    runtime, reference = Runtime(build, bundle), deploycc.load(bundle, "onnxruntime")
    context = runtime.context()
    a, b, tall = scene(1, (160, 120)), scene(2, (320, 240)), scene(3, (120, 160))
    blank = np.full_like(a, 128)
    alone = [runtime.detect(context, image)[0] for image in (a, blank, b, tall, a)]
    assert (driver.graphs_made, driver.replays) == (2, 3)
    for found, expected in zip(alone, reference.predict([a, blank, b, tall, a]), strict=True):
        if len(expected):
            assert_matches(expected, found, reference.bundle.manifest.postprocess)
    assert [len(found) for found in alone] == [3, 0, 3, 3, 3]
    assert_identical(alone[0], alone[4])

    engine.batches.clear()
    together = runtime.detect(context, a, tall, blank, b)  # More than the limit of 2, on two canvases.
    assert sorted(engine.batches) == [1, 1, 2] and not len(together[2]) and runtime.detect(context) == []
    for found, at in zip(together[:2] + together[3:], (0, 3, 2), strict=True):
        assert_matches(alone[at], found, reference.bundle.manifest.postprocess)

    contexts = [context, *(runtime.context() for _ in range(3))]
    runtime.probe.call("close", runtime.model, None)  # The contexts keep it alive.
    with ThreadPoolExecutor(4) as pool:
        for (found,), at in zip(pool.map(runtime.detect, contexts, (a, b, tall, a)), (0, 2, 3, 0), strict=True):
            assert_identical(found, alone[at])
    for each in contexts:
        assert not driver.idle()
        runtime.probe.call("close", None, each)
    assert driver.idle()


def memory_order_and_stream(build, bundle):
    driver, _ = simulation.install(build, bundle, interpret_resize=True)
    runtime, stream, address = Runtime(build, bundle), (c_uint64 * 1)(), (c_uint64 * 1)()
    driver.cuStreamCreate(stream, 0)
    context, rgb = runtime.context(stream[0], graphs=False), scene(1, (161, 120))
    (expected,) = runtime.detect(context, Image.of(rgb, row_bytes=0))
    assert len(expected) == 3

    padded = np.random.default_rng(0).integers(0, 256, (120, 170, 3), np.uint8)
    padded[:, 4:165] = rgb[..., ::-1]
    driver.allocate(driver.memory, address, padded.nbytes)
    on_device = view(address[0], padded.shape, np.uint8)
    driver.queues[stream[0]].append(lambda: np.copyto(on_device, padded))  # The caller's own work, still queued.
    images = Image.of(on_device[:, 4:165], bgr=1, on_device=1), Image.of(padded[:, 4:165], bgr=1)
    for image in images:
        assert_identical(runtime.detect(context, image)[0], expected)
    assert set(driver.synchronized) == {stream[0]} and driver.graphs_made == 0
    runtime.probe.call("close", None, context)
    assert stream[0] in driver.queues  # It is the caller's.


def refusals(build, bundle, for_another_gpu):
    driver, engine = simulation.install(build, bundle)
    with pytest.raises(deploycc.DeployccError, match=r"no usable NVIDIA GPU number 1.*invalid device.*nvidia-smi"):
        Runtime(build, bundle, device=1)
    with pytest.raises(deploycc.DeployccError, match=r"compiled for sm 120, but this GPU is sm 86.*--sm 86"):
        Runtime(build, for_another_gpu)
    engine.folder = for_another_gpu
    both_sides = r"RTX 1.2.3 for sm 86, .* on Simulated GPU \(sm 86\): The engine is for another device.*build-engine"
    with pytest.raises(deploycc.DeployccError, match=both_sides):
        Runtime(build, bundle)
    assert driver.idle()

    engine.folder, picture = bundle, scene(1, (160, 120))
    runtime = Runtime(build, bundle)
    context = runtime.context()
    (expected,) = runtime.detect(context, picture)
    for changes, words in [
        ({"pixels": None}, "pixels are null"),
        ({"width": 0}, "0 x 120 pixels"),
        ({"width": 100_000, "height": 100_000}, "Scale it down"),
        ({"width": 16_000, "height": 2}, "too thin"),
        ({"row_bytes": 479}, "at least 480"),
        ({"row_bytes": -480}, "top row first"),
        ({"on_device": 1}, "Use Memory::host"),
    ]:
        with pytest.raises(deploycc.DeployccError, match=words):
            runtime.detect(context, picture, Image.of(picture, **changes))
    for name, value in (("count", 4), ("count", -1), ("labels", 99)):
        engine.alter = lambda outputs, name=name, value=value: outputs[name].fill(value)
        with pytest.raises(deploycc.DeployccError, match="out of range"):
            runtime.detect(context, picture)
    engine.alter, driver.memory_left = lambda outputs: None, 1000
    for attempt in (runtime.context, lambda: runtime.detect(context, scene(1))):
        with pytest.raises(deploycc.DeployccError, match=r"out of memory. Free some"):
            attempt()
    driver.memory_left = float("inf")
    assert_identical(runtime.detect(context, picture)[0], expected)

    engine.capturable, graphs, blank = False, driver.graphs_made, np.full((96, 96, 3), 128, np.uint8)
    assert [len(runtime.detect(context, blank)[0]) for _ in range(2)] == [0, 0]  # It runs without a graph.
    assert driver.graphs_made == graphs and not driver.capturing
    runtime.probe.call("close", runtime.model, context)
    assert driver.idle()


def vanishing_segment(build, bundle):
    _, engine = simulation.install(build, bundle)
    segments = np.zeros((1, 96, 128), np.int32)
    segments[0, :10, :20], segments[0, :, 110:], segments[0, 50:, :100] = 1, 2, 3  # The image is 100 wide.

    def as_segments(outputs):
        del outputs["masks"]
        outputs.update(segments=segments, count=np.int32([[3]]), labels=np.int32([[1, 2, 3]]))
        outputs["boxes"][:] = [0, 0, 20, 10], [110, 0, 128, 96], [0, 50, 100, 96]

    engine.alter, runtime = as_segments, Runtime(build, bundle)
    (found,) = runtime.detect(runtime.context(), scene(0, (100, 96)))
    assert found.labels.tolist() == [1, 3]
    np.testing.assert_array_equal(found.masks, [segments[0, :, :100] == number for number in (1, 3)])


def test_a_segment_that_lies_in_the_padding_is_dropped(build, toy_bundle, tmp_path):
    opened = Bundle.open(shutil.copytree(toy_bundle, tmp_path / "panoptic"))
    settings = Postprocess(score_threshold=0, max_detections=3, form="segments", things=1)
    write_manifest(opened.folder, opened.manifest.model_copy(update={"postprocess": settings}))
    simulate(vanishing_segment, build, with_mock_engine(opened.folder, tmp_path / "bundle"))


@pytest.fixture
def bundle(toy_bundle, tmp_path):
    return with_mock_engine(toy_bundle, tmp_path / "bundle")


def test_batches_and_threads_give_the_results_alone_and_nothing_leaks(build, toy_bundle):
    simulate(batches_threads_and_graphs, build, toy_bundle)


def test_device_memory_bgr_strides_and_the_callers_stream(build, bundle):
    simulate(memory_order_and_stream, build, bundle)


def test_errors_name_the_cause_and_leave_the_context_usable(build, bundle, toy_bundle, tmp_path):
    simulate(refusals, build, bundle, with_mock_engine(toy_bundle, tmp_path / "other", (120,)))
