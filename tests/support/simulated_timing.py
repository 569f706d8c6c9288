"""The simulated GPU with what benchmarks need: events, a count of free memory, and TensorRT's layer profiler.

Its clock is the host's at the moment when the stream reaches an event, so work that is still queued is not counted.
"""

import time
from ctypes import POINTER, c_float, c_uint

from tests.support import simulated_gpu
from tests.support.simulated_gpu import HANDLE, OUT, api

TOTAL_BYTES = 1 << 34


class Driver(simulated_gpu.Driver):
    @api(OUT, c_uint)
    def cuEventCreate(self, out, flags):
        self.new(out, {})

    @api(HANDLE)
    def cuEventDestroy(self, event):
        del self.objects[event]

    @api(HANDLE, HANDLE)
    def cuEventRecord(self, event, stream):
        self.objects[event] = state = {"stream": stream}
        self.submit(stream, lambda: state.update(reached=time.perf_counter()))

    @api(HANDLE)
    def cuEventSynchronize(self, event):
        state = self.objects[event]
        while "reached" not in state:
            self.queues[state["stream"]].pop(0)()

    @api(POINTER(c_float), HANDLE, HANDLE)
    def cuEventElapsedTime(self, out, start, end):
        out[0] = 1e3 * (self.objects[end]["reached"] - self.objects[start]["reached"])

    @api(OUT, OUT)
    def cuMemGetInfo(self, free, total):
        free[0], total[0] = TOTAL_BYTES - sum(map(len, self.memory.values())), TOTAL_BYTES


def install(folder, layers=()):
    """As `simulated_gpu.install`. A context with a profiler reports `layers`, names and times, on each run."""
    import tensorrt_rtx as trt

    from deploycc.engine.libraries import ContextFactory

    simulated_gpu.Driver = Driver
    driver, make = simulated_gpu.install(folder), ContextFactory.__call__

    def profiled(factory):
        context = make(factory)
        execute = context.execute_async_v3

        def reporting(stream):
            if isinstance(context.profiler, trt.IProfiler):
                assert not driver.capturing
                for name, ms in layers:
                    context.profiler.report_layer_time(name, ms)
            return execute(stream)

        context.execute_async_v3 = reporting
        return context

    ContextFactory.__call__ = profiled
    return driver
