"""The Triton model: its config under Triton's own schema, and its client against a server on loopback."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

import deploycc
from deploycc import builtin
from deploycc.bundle.store import Bundle
from deploycc.engine.libraries import builder_environment
from deploycc.engine.plugin_library import REGISTER
from deploycc.serving.triton import package
from deploycc.serving.triton_client import connect
from deploycc.worker import Worker
from tests.plugins.simulation import with_mock_engine
from tests.support.commands import output_of
from tests.support.models import SCENES, assert_identical

TYPES = {model_config_pb2.TYPE_FP32: "float32", model_config_pb2.TYPE_INT32: "int32"}


@pytest.fixture
def plugin_dir(tmp_path):
    """Packaging only copies the library."""
    (tmp_path / "cpp/lib").mkdir(parents=True)
    (tmp_path / "cpp/lib" / REGISTER).write_text("the library")
    return tmp_path / "cpp"


def read_config(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


def declared(tensors):
    return {tensor.name: (TYPES[tensor.data_type], [-1, *tensor.dims]) for tensor in tensors}


def parsed_tensors(path):
    """The inputs and outputs as TensorRT sees them. An engine itself opens only on a GPU."""
    import tensorrt_rtx as trt
    from polygraphy.backend.trt import NetworkFromOnnxPath

    from deploycc.engine.plugin import register_plugin

    register_plugin("tensorrt_rtx")
    _builder, network, _parser = NetworkFromOnnxPath(str(path), strongly_typed=True)()
    sides = map(network.get_input, range(network.num_inputs)), map(network.get_output, range(network.num_outputs))
    return [{t.name: (np.dtype(trt.nptype(t.dtype)).name, [*t.shape]) for t in side} for side in sides]


def test_the_command_writes_a_model_that_agrees_with_tensorrts_network(toy_bundle, plugin_dir, tmp_path):
    repository = tmp_path / "my models"
    words = ["package", toy_bundle, "--format", "triton", "-o", repository, "--name", "toy", "--plugin-dir", plugin_dir]
    said = output_of(*words)
    assert "Triton cannot load this engine" in said
    model = repository / "toy"
    assert f"'--backend-config=tensorrt,plugins={model / REGISTER}'" in said
    assert (model / "1/model.plan").read_bytes() == (toy_bundle / "fp16.engine").read_bytes()
    assert (model / REGISTER).read_text() == "the library" and [*repository.iterdir()] == [model]

    config = read_config(model)
    assert (config.name, config.platform, config.max_batch_size) == ("toy", "tensorrt_plan", 2)
    assert config.HasField("dynamic_batching") and not any(tensor.allow_ragged_batch for tensor in config.input)
    with builder_environment("tensorrt_rtx") as environment, Worker("TensorRT", environment) as worker:
        parsed = worker.call(f"{__name__}:parsed_tensors", model / "graph.onnx")
    assert [declared(config.input), declared(config.output)] == parsed

    trtexec = tmp_path / "trtexec"
    trtexec.write_text('#!/bin/sh\nprintf "%s\\n" "$@" > rebuilt.plan\n')
    trtexec.chmod(0o755)
    subprocess.run(["sh", model / "rebuild.sh"], env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, check=True)
    flags = (model / "1/model.plan").read_text().split()
    assert {"--onnx=graph.onnx", "--stronglyTyped", f"--staticPlugins=./{REGISTER}"} < set(flags)
    assert "--maxShapes=images:2x3x128x128,image_sizes:2x2" in flags


class Server(service_pb2_grpc.GRPCInferenceServiceServicer):
    """Holds requests and replies to the config, as Triton does. ONNX Runtime takes the engine's place."""

    def __init__(self, config, run):
        self.config, self.run = config, run

    @staticmethod
    def check(arrays, tensors):
        assert arrays.keys() == declared(tensors).keys()
        for name, (dtype, dims) in declared(tensors).items():
            assert arrays[name].dtype == dtype
            assert all(dim in (-1, size) for dim, size in zip(dims, arrays[name].shape, strict=True))

    def ModelInfer(self, request, context):
        assert request.model_name == self.config.name
        inputs = {
            tensor.name: np.frombuffer(raw, triton_to_np_dtype(tensor.datatype)).reshape(tensor.shape)
            for tensor, raw in zip(request.inputs, request.raw_input_contents, strict=True)
        }
        self.check(inputs, self.config.input)
        outputs, reply = self.run(inputs), service_pb2.ModelInferResponse()
        self.check(outputs, self.config.output)
        for name, array in outputs.items():
            reply.outputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
            reply.raw_output_contents.append(array.tobytes())
        return reply


@pytest.mark.parametrize("name", [*builtin.MODELS, "fcos"])
def test_every_familys_client_gets_deployccs_own_results(builtin_bundle, name, plugin_dir, tmp_path):
    bundle = with_mock_engine(builtin_bundle(name), tmp_path / name)
    model, local = (
        package(bundle, tmp_path / "models", plugin_dir=plugin_dir).folder,
        deploycc.load(bundle, "onnxruntime"),
    )
    config, graph = read_config(model), onnx.load(bundle / "model.onnx").graph
    assert [tensor.name for tensor in config.output] == [tensor.name for tensor in graph.output]
    server = grpc.server(ThreadPoolExecutor(1), options=[("grpc.max_receive_message_length", -1)])
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Server(config, local.runner.run), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        (found,), (expected,) = connect(address, model).predict(SCENES[:1]), local.predict(SCENES[:1])
        assert len(expected)
        assert_identical(found, expected)
        if name == "maskrcnn-tiny":
            said = subprocess.check_output([sys.executable, model / "client.py", address, SCENES[0]], text=True)
            assert len(said.splitlines()) == len(expected) and local.classes[expected.labels[0]] in said
    finally:
        server.stop(None)


def test_names_stay_text_and_nothing_is_overwritten_or_half_written(toy_bundle, plugin_dir, tmp_path):
    bundle, repository = shutil.copytree(toy_bundle, tmp_path / '.a "b"\n$c'), tmp_path / "models"
    model = package(bundle, repository, plugin_dir=plugin_dir).folder
    assert read_config(model).name == model.name == "a__b___c"
    for options, words in [
        ({}, "exists, so it is left alone"),
        ({"name": "../up"}, "cannot name a model"),
        ({"name": 'a" } x {'}, "cannot name a model"),
        ({"name": "b", "precision": "int8"}, "build-engine"),
        ({"name": "b", "plugin_dir": tmp_path}, "build-plugins"),
    ]:
        with pytest.raises(deploycc.InputError, match=words):
            package(bundle, repository, **{"plugin_dir": plugin_dir} | options)
    (bundle / "fp16.engine").write_bytes(b"cut")
    with pytest.raises(deploycc.InputError, match="damaged"):
        package(bundle, repository, name="b", plugin_dir=plugin_dir)
    assert [*repository.iterdir()] == [model] and not Bundle.open(model).manifest.files
