"""Give a test a process of its own, in which it can install the simulated GPU.

Each is a fork of one parent that has imported the libraries, which would take a new process seconds.
"""

import gc
import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import pytest

from deploycc.cuda import find_gpu
from deploycc.worker import Worker

no_gpu = pytest.mark.skipif(bool(find_gpu()), reason="a real GPU is present")
_LIBRARIES = ("deploycc.benchmark.run", "deploycc.exporter.bundle", "deploycc.engine.build", "tensorrt_rtx", "triton")


@cache
def _parent():
    return Worker("The simulated GPU", {"TRITON_INTERPRET": "1"})


def simulate(scenario, *arguments):
    return _parent().call(f"{__name__}:in_a_fork", scenario, arguments)


def in_a_fork(scenario, arguments):
    for name in _LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_reporting, scenario, arguments).result()


def _reporting(scenario, arguments):
    try:
        return scenario(*arguments)
    except pytest.fail.Exception as failure:  # It is no `Exception`, so it would end the parent.
        raise AssertionError(str(failure)) from failure
