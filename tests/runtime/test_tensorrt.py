"""The TensorRT backend's own logic, on the simulated GPU. The GPU suite checks it on a real one."""

import gc
import shutil

import numpy as np
import pytest

import deploycc
from deploycc.runtime.backends import tensorrt
from tests.support import simulated_gpu
from tests.support.models import assert_identical, scene
from tests.support.simulate import no_gpu, simulate

pytestmark = no_gpu


def graphs_and_buffers(bundle):
    driver = simulated_gpu.install(bundle)
    tensorrt.FIRST_BYTES = 1024  # So that both buffers must grow.
    predictor = deploycc.load(bundle)
    assert str(predictor) == "tensorrt fp16 on Simulated GPU"
    large = scene(1, (400, 300))
    blank, busy, again = (predictor.predict([image])[0] for image in (np.full_like(large, 128), large, large))
    assert (len(blank), len(busy)) == (0, 3)
    assert_identical(busy, again)
    assert (driver.graphs_made, driver.replays) == (1, 3)
    assert driver.bytes_downloaded < busy.masks.size  # Two busy images' crops, against one's full masks.

    predictor.predict([scene(2)])
    assert driver.graphs_made == 2
    assert_identical(busy, again)  # Results do not live in the buffers that later calls reuse.
    del predictor
    gc.collect()
    assert not driver.memory and not driver.pinned and not driver.queues


def test_one_graph_a_canvas_small_downloads_and_no_leak(toy_bundle):
    simulate(graphs_and_buffers, toy_bundle)


def refusals(bundle, elsewhere):
    simulated_gpu.install(elsewhere)  # This GPU knows none of the bundle's engines.
    with pytest.raises(deploycc.InputError, match=r"for sm 86, .* Simulated GPU .*another device.*build-engine"):
        deploycc.load(bundle, "tensorrt")
    with pytest.raises(deploycc.InputError, match=r"build-engine .* --precision fp32"):
        deploycc.load(bundle, "tensorrt", "fp32")
    assert deploycc.load(bundle).backend == "onnxruntime"
    deploycc.build_engine(bundle, sm=[120])
    with pytest.raises(deploycc.InputError, match=r"compiled for sm 120, but this GPU is sm 86.*--sm 86"):
        deploycc.load(bundle, "tensorrt")


def test_an_engine_for_another_gpu_names_both_sides_and_the_cure(toy_bundle, tmp_path):
    simulate(refusals, shutil.copytree(toy_bundle, tmp_path / "bundle"), tmp_path / "elsewhere")
