"""The checks of the `kernels` stage, with the C++ executor in place of Python's. It needs no TensorRT."""

import itertools
from unittest import mock

from bench.gpu import cpp_probe, kernels
from bench.gpu.rig import Findings, Rig
from deploycc.plans.launcher import Launcher


def run(rig: Rig) -> Findings:
    probe = cpp_probe.Probe(cpp_probe.build_tree(optimized=not rig.toy))
    with mock.patch.object(Launcher, "launch", lambda self, *arguments: probe.launch(self.plan, *arguments)):
        yield from itertools.islice(kernels.run(rig), 1 if rig.toy else None)
