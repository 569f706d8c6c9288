import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import deploycc
from deploycc.data.images import read_frame
from deploycc.sources.saved import source_of
from tests.support.models import SCENES, assert_identical, assert_matches, scene
from tests.support.simulate import no_gpu

BLANK = np.full((480, 640, 3), 128, np.uint8)


@pytest.fixture(scope="module")
def predictor(tiny_bundle):
    return deploycc.load(tiny_bundle, "onnxruntime")


@pytest.fixture(scope="module")
def source(predictor):
    return source_of(predictor.bundle)


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_one_bundle_matches_the_source_at_every_size(tiny_bundle, source, backend):
    predictor = deploycc.load(tiny_bundle, backend)
    images = [scene(0, (640, 480)), scene(1, (375, 500)), scene(3, (1920, 1080)), scene(2, (100, 77))]
    for image, found in zip(images, predictor.predict(images), strict=True):
        assert_matches(source.detect(image), found, predictor.bundle.manifest.postprocess)
        assert found.masks.shape == (len(found), *image.shape[:2]) and found.masks.dtype == bool
        assert found.boxes.min() >= 0 and (found.boxes[:, 2:] <= np.array(image.shape[1::-1]) + 1e-3).all()
        assert (np.diff(found.scores) <= 0).all()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_interpreter_runs_the_kernels_on_the_plugin_graph(toy_bundle, small_scene, precision):
    report = deploycc.verify(toy_bundle, small_scene, backend="interpreter", precision=precision)
    assert report.matches and report.matched == 3


def test_paths_pictures_and_arrays_give_the_same(predictor):
    strided = np.asfortranarray(scene(1))
    first, *others = predictor.predict([SCENES[1], str(SCENES[1]), Image.open(SCENES[1]), scene(1), strided])
    for other in others:
        assert_identical(first, other)


def test_an_empty_image_does_not_spoil_the_next(predictor):
    results = [predictor.predict([image])[0] for image in (BLANK, scene(), BLANK, scene())]
    assert [len(found) > 0 for found in results] == [False, True, False, True]
    assert results[0].masks.shape == (0, 480, 640) and results[0].boxes.shape == (0, 4)
    assert_identical(results[1], results[3])


def test_batches_are_split_by_canvas_and_limit_and_keep_their_order(tiny_bundle, predictor):
    batching = deploycc.load(tiny_bundle, "onnxruntime")
    batching.runner.batch_size = 3
    images = [scene(0), BLANK, scene(2), scene(1), scene(3), scene(1), scene(0)]
    for together, alone in zip(batching.predict(images), predictor.predict(images), strict=True):
        assert len(together) == len(alone)
        if len(alone):
            assert_matches(alone, together, predictor.bundle.manifest.postprocess)

    def one_buffer():
        buffer = np.empty_like(BLANK)
        for image in (scene(0, (640, 480)), BLANK):
            buffer[:] = image
            yield buffer

    assert [len(found) > 0 for found in batching.predict(one_buffer())] == [True, False]


def test_threads_give_the_serial_results(predictor):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(predictor.predict, [[path] for path in SCENES]))
    for (threaded,), serial in zip(results, predictor.predict(SCENES), strict=True):
        assert_identical(threaded, serial)


def test_the_trunk_sees_what_the_source_feeds_it_padding_included(predictor, source):
    image = np.zeros((300, 421, 3), np.uint8)
    image[:, :200, 0] = image[:, 200:, 2] = 255
    expected = source.trace(image)["input"]
    assert not expected[..., -1].any()
    actual = predictor.runner.trace(read_frame(image, predictor.bundle.manifest))["input"]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_running_a_bundle_does_not_import_pytorch(tiny_bundle, tmp_path):
    arguments = ["predict", str(tiny_bundle), str(SCENES[0]), "--json", str(tmp_path / "out.json")]
    code = (
        f"import sys; from deploycc.cli.main import cli; cli({arguments!r}, standalone_mode=False);"
        "assert not {'torch', 'triton'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cuda"}, "Choose from tensorrt"),
        ({"precision": "int4"}, "not supported"),
        ({"backend": "torch", "precision": "fp16"}, "FP32 reference"),
    ],
)
def test_wrong_choices_are_refused(tiny_bundle, options, message):
    with pytest.raises(deploycc.InputError, match=message):
        deploycc.load(tiny_bundle, **options)


@no_gpu
def test_with_no_gpu_the_default_is_onnxruntime_and_tensorrt_never_falls_back(toy_bundle):
    assert str(deploycc.load(toy_bundle)) == "onnxruntime fp32 on CPU"
    with pytest.raises(deploycc.InputError, match="no usable NVIDIA GPU"):
        deploycc.load(toy_bundle, "tensorrt")


def test_one_image_outside_a_list_is_refused(predictor):
    for image in (SCENES[0], BLANK):
        with pytest.raises(deploycc.InputError, match="list of images"):
            predictor.predict(image)
