"""The simulated GPU, extended for the C++ code, which runs in this process and calls the same driver.

Here an engine is the portable model in ONNX Runtime, for Python and C++ alike. The kernels around it are interpreted.
"""

import ast
import ctypes
import os
import shutil
import tempfile
import threading
import traceback
from ctypes import POINTER, c_char_p, c_int, c_uint64, c_void_p
from typing import get_args
from unittest import mock

import numpy as np

from deploycc.bundle.manifest import Engine
from deploycc.bundle.store import Bundle, describe_file, write_manifest
from deploycc.engine.tensors import input_specs, output_specs
from deploycc.forms.plans import RuntimePlans
from deploycc.plans.schema import DType, KernelImage
from tests.support import simulated_gpu
from tests.support.simulated_gpu import HANDLE, OUT, SM, api, view

_INVALID_VALUE, _OUT_OF_MEMORY, _INVALID_DEVICE = 1, 2, 101


def mock_compiled(plan, architectures=(SM,)):
    """With images that only name their kernel, which saves compiling. Every other one wants much shared memory."""

    def compiled(at, kernel):
        kinds = [kind for kinds in kernel.signature.values() for kind in ([kinds] if isinstance(kinds, str) else kinds)]
        images = {
            sm: KernelImage(
                cubin=b"\x7fELF".ljust(64, b"\0") + f"{sm} {kernel.model_dump_json()}\0".encode(),
                entry=f"kernel_{at}_for_{sm}",
                shared_bytes=at % 2 * 65536 + sm,
                parameters=len(kinds) + 2,
            )
            for sm in architectures
        }
        return kernel.model_copy(update={"images": images})

    return plan.model_copy(update={"kernels": tuple(compiled(*each) for each in enumerate(plan.kernels))})


def with_mock_engine(bundle, copy, architectures=(SM,)):
    """A copy of a bundle whose one engine is of use only on this simulated GPU."""
    manifest = Bundle.open(shutil.copytree(bundle, copy)).manifest
    plans = {name: plan and mock_compiled(plan, architectures) for name, plan in RuntimePlans.make(manifest)}
    files = {"engine": "fp16.engine", "onnx": "fp16.onnx", "kernels": "fp16.kernels.json"}
    (copy / files["engine"]).write_text(str(copy))
    shutil.copy(copy / "model.onnx", copy / files["onnx"])
    (copy / files["kernels"]).write_text(RuntimePlans(**plans).model_dump_json())
    built = {"precision": "fp16", "plugins": 1, "library": "tensorrt_rtx", "version": "1.2.3", "targets": "sm 86"}
    changes = {
        "files": manifest.files | {name: describe_file(copy / name, "", "") for name in files.values()},
        "engines": {"fp16": Engine(**built, architectures=architectures, **files)},
    }
    write_manifest(copy, manifest.model_copy(update=changes))
    return copy


def returning_status(*argument_types):
    """As `api`, for a method that may return an error code, which the driver's own wrapper would drop."""

    def mark(method):
        prototype = ctypes.CFUNCTYPE(c_int, *argument_types)

        def bind(self):
            bound = lambda *arguments: method(self, *arguments) or 0  # noqa: E731
            return mock.Mock(prototype=lambda _: prototype(bound))

        return property(bind)

    return mark


class Driver(simulated_gpu.Driver):
    def __init__(self):
        super().__init__()
        self.retained, self.memory_left, self.synchronized = 0, float("inf"), []
        self._interpreter = threading.Lock()

    @returning_status(POINTER(c_int), c_int)
    def cuDeviceGet(self, out, ordinal):
        out[0] = 0
        return ordinal and _INVALID_DEVICE

    @api(c_int, POINTER(c_char_p))
    def cuGetErrorString(self, status, out):
        out[0] = {_OUT_OF_MEMORY: b"out of memory", _INVALID_DEVICE: b"invalid device ordinal"}.get(status)

    @api(OUT, c_int)
    def cuDevicePrimaryCtxRetain(self, out, device):
        self.retained += 1
        super().cuDevicePrimaryCtxRetain(out, device)

    @api(c_int)
    def cuDevicePrimaryCtxRelease(self, device):
        self.retained -= 1

    @api(HANDLE, OUT)
    def cuCtxGetId(self, context, out):
        self.cuCtxGetCurrent(out)

    @api(HANDLE, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        assert (attribute, value) == (8, self.objects[function].image_for(SM).shared_bytes)

    @returning_status(OUT, c_int, HANDLE)
    def cuPointerGetAttribute(self, out, attribute, address):
        known = any(start <= address < start + len(block) for start, block in self.memory.items())
        return 0 if known else _INVALID_VALUE

    @returning_status(OUT, c_uint64)
    def cuMemAlloc(self, out, size):
        return _OUT_OF_MEMORY if size > self.memory_left else self.allocate(self.memory, out, size)

    @api(HANDLE)
    def cuStreamSynchronize(self, stream):
        self.synchronized.append(stream)
        with self._interpreter:  # Triton's serves one thread at a time.
            super().cuStreamSynchronize(stream)

    @api(OUT, c_void_p)
    def cuModuleLoadData(self, out, image):
        """C++ has its own copy of each cubin, so it is known by its content."""

        def same(cubin):  # In pieces, so as not to read far past the end of a shorter one.
            pieces = ((at, cubin[at : at + 64]) for at in range(0, len(cubin), 64))
            return all(ctypes.string_at(image + at, len(piece)) == piece for at, piece in pieces)

        self.new(out, next(kernel for kernel in self.kernels.values() if same(kernel.image_for(SM).cubin)))

    def learn_kernels(self, folder):
        for path in folder.rglob("*.kernels.json"):
            for _, plan in RuntimePlans.model_validate_json(path.read_bytes()):
                self.kernels |= {id(kernel): kernel for kernel in (plan.kernels if plan else ()) if SM in kernel.images}

    def idle(self):
        """Whether everything has been given back."""
        graphs = [made for made in self.objects.values() if isinstance(made, list)]
        return not (self.memory or self.pinned or self.queues or graphs or self.retained)


def install_driver(kind):
    """A driver alone, with no TensorRT and no PyTorch."""
    with mock.patch.object(simulated_gpu, "Driver", kind):
        return simulated_gpu._install_driver()


class StandInEngine:
    """Answers native/stand_in_engine.cpp for the bundle under `folder` whose engine was loaded last."""

    def __init__(self, driver, folder):
        self.driver, self.folder = driver, folder
        self.batches, self.capturable, self.alter = [], True, lambda outputs: None

    def answer(self, request, reply):
        verb, arguments = request.decode().split(" ", 1)
        try:
            text, succeeded = getattr(self, verb)(*ast.literal_eval(f"({arguments},)")) or "", True
        except Exception as error:
            traceback.print_exc()
            text, succeeded = str(error), False
        ctypes.memmove(reply, text.encode(), min(len(text), 4000))
        return succeeded

    def open(self, data):
        from deploycc.runtime.backends.onnxruntime import OnnxRuntimeBackend

        paths = [path for path in self.folder.rglob("*.engine") if path.read_bytes() == data]
        if not paths:
            raise LookupError("The engine is for another device.")
        bundle = Bundle.open(paths[0].parent)
        self.manifest, self._backend = bundle.manifest, OnnxRuntimeBackend(bundle, "fp32")

    def run(self, inputs):
        outputs = self._backend.run(inputs)
        self.alter(outputs)
        return outputs

    def deserialize(self, address, size):
        self.open(ctypes.string_at(address, size))

    def outputs(self, images):
        return " ".join(
            " ".join(map(str, [name, get_args(DType).index(dtype), 1 + len(shape), images[0], *shape]))
            for name, (dtype, shape) in output_specs(self.manifest, tuple(images[2:])).items()
        )

    def enqueue(self, images, addresses, memory, stream):
        assert self.capturable or stream not in self.driver.capturing, "It cannot be captured."
        self.driver.check_range(self.driver.memory, *memory)
        specs = input_specs(self.manifest, tuple(images[2:])) | output_specs(self.manifest, tuple(images[2:]))
        assert addresses.keys() == specs.keys() and not any(address % 256 for address in addresses.values())
        tensors = {name: view(addresses[name], (images[0], *shape), dtype) for name, (dtype, shape) in specs.items()}
        for name, tensor in tensors.items():
            self.driver.check_range(self.driver.memory, addresses[name], tensor.nbytes)

        def work():
            self.batches.append(images[0])
            outputs = self.run({name: tensors[name] for name in self.manifest.inputs})
            for name, values in outputs.items():
                np.copyto(tensors[name], values, "no")

        self.driver.submit(stream, work)


def install(build, folder, *, interpret_resize=False):
    """Bundles under `folder` become runnable from C++ and from Python. Returns the driver and the engine."""
    from tests.support import simulated_engine

    with mock.patch.object(simulated_gpu, "Driver", Driver):
        driver = simulated_gpu.install(folder)
    driver.learn_kernels(folder)
    driver.interprets_resize = interpret_resize

    engine = StandInEngine(driver, folder)
    engine.callback = ctypes.CFUNCTYPE(ctypes.c_bool, c_char_p, c_void_p)(engine.answer)
    library = ctypes.CDLL(str(build / "tests" / "libstand_in.so"))
    c_void_p.in_dll(library, "deploycc_answer").value = ctypes.cast(engine.callback, c_void_p).value

    def portable_model(*_):
        engine.open(next(folder.rglob("*.engine")).read_bytes())
        return mock.Mock(run=engine.run)

    simulated_engine.PluginGraph, driver.engine = portable_model, engine
    return driver, engine


def run_example(build, *arguments):
    """As `cpp_probe.run_example`, but in this process."""
    words = [os.fsencode(word) for word in ("deploycc_predict", *arguments)]
    with tempfile.TemporaryFile("w+") as said:
        before = {number: os.dup(number) for number in (1, 2)}
        for number in before:
            os.dup2(said.fileno(), number)
        status = ctypes.CDLL(str(build / "tests" / "libexample.so")).main(len(words), (c_char_p * len(words))(*words))
        for number, saved in before.items():
            os.dup2(saved, number)
            os.close(saved)
        said.seek(0)
        return status, said.read()
