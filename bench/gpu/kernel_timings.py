"""The timings of `python -m bench.kernels`: each op on typical, crowded and empty inputs."""

from bench.gpu.plans import load_plans
from bench.gpu.rig import Findings, Rig
from bench.kernels.timing import measure
from bench.kernels.workloads import LOADS, WORKLOADS, Load


def timings(rig: Rig, names: tuple[str, ...], loads: tuple[Load, ...] = LOADS) -> Findings:
    """One wrong op or failing peer does not hide the others' times."""
    load_plans([plan for name in names for plan in WORKLOADS[name]("typical", rig.toy).plans()])
    failed = []
    for load in loads:
        for name in names:
            try:
                yield f"{name}/{load}", measure(rig, WORKLOADS[name](load, rig.toy), by_launch=load == "typical")
            except Exception as error:
                failed.append(f"{name}/{load}: {error!r}")
    assert not failed, "\n".join(failed)


def run(rig: Rig) -> Findings:
    for name, row in timings(rig, ("mask_nms_given",), ("typical",)) if rig.toy else timings(rig, (*WORKLOADS,)):
        yield name, row
        if name == "mask_nms_given/typical":
            yield "mask_nms_over_matrix_nms", row["speedup"]
