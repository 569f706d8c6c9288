import numpy as np
import onnx
import onnxruntime

from deploycc.bundle.calibration import INT8_CPU_MODEL
from deploycc.bundle.manifest import MODEL
from deploycc.bundle.store import Bundle
from deploycc.data.images import read_frame
from deploycc.data.inputs import model_inputs
from deploycc.runtime.backends.onnxruntime import Session
from deploycc.surgery.channels_last import flatten_channels_last
from deploycc.surgery.graph import to_graph, to_model
from tests.support.models import scene


def feed(bundle):
    inputs = model_inputs([read_frame(scene(), Bundle.open(bundle).manifest)])
    return {name: inputs[name] for name in ("images", "image_sizes")}


def test_the_box_head_gives_the_same_with_its_channels_last(tiny_bundle):
    graph = to_graph(onnx.load(tiny_bundle / MODEL))
    before = len(graph.nodes)
    flatten_channels_last(graph)
    assert len(graph.nodes) == before + 1  # The mask head starts with a convolution, and is left alone.
    expected, actual = (Session(model).run(feed(tiny_bundle)) for model in (tiny_bundle / MODEL, to_model(graph)))
    assert expected["count"] > 0
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-3)


def test_the_int8_model_runs_with_onnx_runtimes_default_options(calibrated):
    bundle, _ = calibrated
    assert onnxruntime.InferenceSession(bundle / INT8_CPU_MODEL).run(["count"], feed(bundle))[0] > 0
