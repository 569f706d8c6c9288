"""Time a piece of work on the GPU, beside its peer and its memory-bandwidth floor, once both are found to be right."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from bench.gpu.plans import Bound
from bench.gpu.rig import Rig
from bench.kernels.work import Work


@cache
def bytes_a_millisecond(rig: Rig) -> float:
    """Read plus written, in a copy that is far larger than any cache."""
    source = torch.zeros(1024 if rig.toy else 1 << 30, dtype=torch.uint8, device=rig.device)
    clock = rig.milliseconds(partial(torch.empty_like(source).copy_, source), capture=False)
    return 2 * len(source) / rig.race({"copy": clock}, 0.1)["copy"]


def clock_of(rig: Rig, plans: Sequence[Bound], first: int | None = None) -> Callable[[], float]:
    """For all the launches, or the `first` few. They are replayed as a graph, as in an engine."""

    def launch() -> None:
        left = first
        for plan in plans:
            plan.launch(left)
            left = left and max(left - len(plan.variant.launches), 0)

    return rig.milliseconds(launch, capture=True)


@torch.no_grad()
def measure(rig: Rig, work: Work, *, by_launch: bool = False) -> dict[str, Any]:
    """Median milliseconds. A peer waits for the host, so it cannot be captured."""
    plans = work.plans()
    bound, outputs = work.bind(rig, plans)
    work.check(outputs)
    clocks, result = {"ms": clock_of(rig, bound)}, dict[str, Any]()
    if peer := work.peer(rig.device):
        peer.check()
        clocks["peer_ms"] = rig.milliseconds(peer.run, capture=False)
    result |= rig.race(clocks, 0.3)
    result["floor_ms"] = work.floor_bytes(plans) / bytes_a_millisecond(rig)
    if peer:
        result["speedup"] = result["peer_ms"] / result["ms"]
    if by_launch:  # A launch depends on those before it, so its time is what it adds to theirs.
        names = [step.name for step in work.steps(plans)]
        totals = rig.race({str(n): clock_of(rig, bound, n + 1) for n in range(len(names))}, 0.2)
        result["launches_ms"] = dict(zip(names, np.diff([0, *totals.values()]).tolist(), strict=True))
    return result
