"""A simulated GPU, for the code that cannot otherwise run here. Install it in a scenario of `simulate`.

The real CUDA bindings call a driver written in Python: device memory is host memory, work waits on its stream
until that is synchronized, and a launch decodes its packed arguments and interprets the kernel. Engines are
built by the real TensorRT, but run by walking the plugin ONNX and calling the real plugin's `enqueue`.
This checks our calls, addresses and ordering. It says nothing about compiled code or TensorRT's own behaviour.
"""

import ctypes
import itertools
import subprocess
import tempfile
import threading
import traceback
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import get_args

import numpy as np

from deploycc.bundle.manifest import Resampler
from deploycc.ops.resize_pad import resize_pad

SM = 86
_TYPES = {"fp32": np.float32, "fp16": np.float16, "i32": np.int32, "i64": np.int64, "i8": np.int8, "u8": np.uint8}
OUT, HANDLE = POINTER(c_uint64), c_uint64


def view(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype).reshape(shape)


def api(*argument_types):
    def mark(method):
        method.prototype = ctypes.CFUNCTYPE(c_int, *argument_types)
        return method

    return mark


class Driver:
    interprets_resize = False

    def __init__(self):
        self.kernels, self.objects, self.memory, self.pinned = {}, {}, {}, {}
        self.queues, self.capturing = {}, {}
        self.graphs_made = self.replays = self.bytes_downloaded = 0
        self._handles, self._thread = itertools.count(0x1000, 16), threading.local()

    def new(self, out, value):
        out[0] = handle = next(self._handles)
        self.objects[handle] = value

    def submit(self, stream, work):
        assert getattr(self._thread, "depth", 0) > 0, "no context is current"
        if stream == 0:
            work()
        else:
            self.capturing.get(stream, self.queues[stream]).append(work)

    @staticmethod
    def check_range(blocks, address, size):
        assert any(start <= address and address + size <= start + len(block) for start, block in blocks.items())

    @staticmethod
    def allocate(blocks, out, size):
        raw = np.full(size + 256, 0xFF, np.uint8)
        block = raw[-raw.ctypes.data % 256 :][:size]
        out[0] = block.ctypes.data
        blocks[block.ctypes.data] = block

    @api(c_uint)
    def cuInit(self, flags):
        pass

    @api(POINTER(c_int), c_int)
    def cuDeviceGet(self, out, ordinal):
        out[0] = 0

    @api(POINTER(c_int))
    def cuCtxGetDevice(self, out):
        out[0] = 0

    @api(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, out, size, device):
        ctypes.memmove(out, b"Simulated GPU\0", 14)

    @api(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, out, attribute, device):
        out[0] = {75: SM // 10, 76: SM % 10}[attribute]

    @api(OUT, c_int)
    def cuDevicePrimaryCtxRetain(self, out, device):
        out[0] = 0x10

    @api(HANDLE)
    def cuCtxPushCurrent(self, context):
        self._thread.depth = getattr(self._thread, "depth", 0) + 1

    @api(OUT)
    def cuCtxPopCurrent(self, out):
        self._thread.depth -= 1

    @api(OUT)
    def cuCtxGetCurrent(self, out):
        assert self._thread.depth > 0
        out[0] = 0x10

    @api(OUT, c_uint)
    def cuStreamCreate(self, out, flags):
        self.new(out, None)
        self.queues[out[0]] = []

    @api(HANDLE)
    def cuStreamDestroy(self, stream):
        del self.queues[stream]

    @api(HANDLE)
    def cuStreamSynchronize(self, stream):
        assert stream not in self.capturing
        while self.queues[stream]:
            self.queues[stream].pop(0)()

    @api(OUT, c_uint64)
    def cuMemAlloc(self, out, size):
        assert not self.capturing
        self.allocate(self.memory, out, size)

    @api(OUT, c_uint64, c_uint)
    def cuMemHostAlloc(self, out, size, flags):
        self.allocate(self.pinned, out, size)

    @api(HANDLE)
    def cuMemFree(self, address):
        del self.memory[address]

    @api(HANDLE)
    def cuMemFreeHost(self, address):
        del self.pinned[address]

    @api(HANDLE, HANDLE, c_uint64, HANDLE)
    def cuMemcpyHtoDAsync(self, device, host, size, stream):
        self.check_range(self.memory, device, size)
        self.check_range(self.pinned, host, size)
        self.submit(stream, lambda: ctypes.memmove(device, host, size))

    @api(HANDLE, HANDLE, c_uint64, HANDLE)
    def cuMemcpyDtoHAsync(self, host, device, size, stream):
        self.check_range(self.memory, device, size)
        self.check_range(self.pinned, host, size)
        self.bytes_downloaded += size
        self.submit(stream, lambda: ctypes.memmove(host, device, size))

    @api(HANDLE, c_int)
    def cuStreamBeginCapture(self, stream, mode):
        self.capturing[stream] = []

    @api(HANDLE, OUT)
    def cuStreamEndCapture(self, stream, out):
        self.new(out, self.capturing.pop(stream))

    @api(OUT, HANDLE, c_uint64)
    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        self.graphs_made += 1
        self.new(out, self.objects[graph])

    @api(HANDLE)
    def cuGraphDestroy(self, graph):
        del self.objects[graph]

    cuGraphExecDestroy = cuGraphDestroy

    @api(HANDLE, HANDLE)
    def cuGraphLaunch(self, graph, stream):
        self.replays += 1
        for work in self.objects[graph]:
            self.submit(stream, work)

    @api(OUT, c_void_p)
    def cuModuleLoadData(self, out, image):
        assert not self.capturing
        self.new(out, self.kernels[image])

    @api(OUT, HANDLE, c_char_p)
    def cuModuleGetFunction(self, out, module, name):
        assert name.decode() == self.objects[module].image_for(SM).entry
        out[0] = module

    @api(HANDLE, *[c_uint] * 7, HANDLE, POINTER(c_void_p), c_void_p)
    def cuLaunchKernel(self, function, x, y, z, threads, one, another, shared, stream, parameters, extra):
        from deploycc.plans.interpreter import interpret_kernel

        kernel = self.objects[function]
        image = kernel.image_for(SM)
        assert (threads, one, another, shared) == (32 * kernel.warps, 1, 1, image.shared_bytes)
        assert min(x, y, z) > 0 and max(y, z) < 65536
        kinds = [k for kind in kernel.signature.values() for k in ([kind] if isinstance(kind, str) else kind)]
        values = []
        for at, kind in enumerate(kinds):
            if kind == "i32":
                values.append(c_int.from_address(parameters[at]).value)
            else:
                address = c_uint64.from_address(parameters[at]).value
                assert not kind.endswith(":16") or address % 16 == 0, "a promised alignment does not hold"
                values.append(view(address, (1,), _TYPES[kind[1:].removesuffix(":16")]))
        assert not any(c_uint64.from_address(parameters[at]).value for at in range(len(kinds), image.parameters))
        run = (
            _resize_in_numpy
            if kernel.source.endswith(":resize_pad") and not self.interprets_resize
            else interpret_kernel
        )
        self.submit(stream, lambda: run(kernel, (x, y, z), values))


def _resize_in_numpy(kernel, _grid, values):
    """The resize kernel has a program for each row, so interpreting it takes seconds an image."""
    pixels, rows, columns, row_bytes, bgr, *sides, canvas, image_size, source_size = values
    image = np.lib.stride_tricks.as_strided(pixels, (rows, columns, 3), (row_bytes, 3, 1))[..., :: -1 if bgr else 1]
    resized = resize_pad(image, sides[:2], sides[2:], get_args(Resampler)[kernel.constants["RESAMPLER"]])
    for target, array in ((canvas, resized), (image_size, sides[:2]), (source_size, (rows, columns))):
        view(target.ctypes.data, np.shape(array), target.dtype)[...] = array


def _install_driver():
    from deploycc.plans import launcher

    driver, callbacks = Driver(), {}

    def callback(method):
        def guarded(*arguments):
            try:
                method(*arguments)
            except BaseException:
                traceback.print_exc()
                return 1
            return 0

        return method.prototype(guarded)

    for name in dir(driver):
        if name.startswith("cu"):
            callbacks[name.encode()] = callback(getattr(driver, name))
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("libcuda.c"), f"{folder}/libcuda.so.1"
        subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
        stub = ctypes.CDLL(library)
    resolve = ctypes.CFUNCTYPE(c_void_p, c_char_p)(lambda name: ctypes.cast(callbacks.get(name), c_void_p).value)
    c_void_p.in_dll(stub, "resolve").value = ctypes.cast(resolve, c_void_p).value
    driver.keep_alive = resolve, callbacks

    # A cubin cannot be run here, so note which kernel each one is, by its address.
    load = launcher.Launcher.__init__

    def noting(self, plan):
        for kernel in plan.kernels:
            driver.kernels[ctypes.cast(kernel.image_for(SM).cubin, c_void_p).value] = kernel
        load(self, plan)

    launcher.Launcher.__init__ = noting
    return driver


def install(folder):
    """Engines in bundles under `folder` become runnable. Returns the driver."""
    import tensorrt_rtx
    import torch

    from tests.support.simulated_engine import runtime_class

    assert not torch.cuda.is_available()  # Asked now, so that PyTorch never sees the simulated driver.
    driver = _install_driver()
    tensorrt_rtx.Runtime = runtime_class(driver, Path(folder))
    return driver
