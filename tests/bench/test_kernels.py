import json
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

from bench import cases
from bench.kernels import sweep, table
from bench.kernels.__main__ import main
from bench.kernels.work import op_work
from bench.kernels.workloads import LOADS, WORKLOADS
from tests.support.simulate import no_gpu, simulate


@no_gpu
def test_without_a_gpu_it_prints_the_table_and_times_nothing(tmp_path):
    result = CliRunner().invoke(main, ["--only", "class_nms", "--results", str(tmp_path)])
    assert result.exit_code == 0 and "nothing was timed" in result.output, result.output
    assert [path.name for path in tmp_path.iterdir()] == ["kernels.json"]
    op = json.loads((tmp_path / "kernels.json").read_text())["ops"]["class_nms"]
    assert op["floor_bytes"] == 4 * (5000 * 4 + 5000 * 80 + 1 + 3 * 100)
    suppress, merge = op["kernels"]
    assert (suppress["stack_bytes"], suppress["programs"], suppress["rounds"]) == (0, 80, 100)
    assert 0 < suppress["loop_instructions"] < suppress["instructions"]
    assert (suppress["verdict"], merge["verdict"]) == ("explained", "clean")
    assert "needs an NVIDIA GPU" in CliRunner().invoke(main, ["--sweep"]).output


def test_narrow_loads_and_an_unknown_loop_are_faults(monkeypatch):
    work = op_work(cases.roi_align_case(0, rois=200, channels=8, canvas=(32, 32), levels=1, size=(2, 2), samples=0))
    (plan,) = work.plans()
    unaligned = plan.kernels[0].model_copy(update={"signature": plan.kernels[0].signature | {"features": ("*fp32",)}})
    monkeypatch.delitem(table.ROUNDS, "pyramid_roi_align")
    rows = dict(table.table({"pool": replace(work, plans=lambda: [plan.model_copy(update={"kernels": (unaligned,)})])}))
    assert rows["pool"]["kernels"][0]["load_bits"] == 32
    assert table.faults(rows) == ["pool pyramid_roi_align: width, rounds"]


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_peer_gives_what_the_reference_does(name):
    for load in LOADS:
        work = WORKLOADS[name](load, True)
        assert work.floor_bytes(work.plans()) > 0
        if peer := work.peer("cpu"):
            peer.check()
            if peer.expected.count_nonzero():
                with pytest.raises(AssertionError, match="other results"):
                    peer._replace(run=lambda peer=peer: torch.zeros_like(peer.expected)).check()


def swept(folder):
    """On a GPU where 256 pairs with 8 warps are fastest, 1024 pairs cannot be launched, and nothing else matters."""
    from bench.gpu import rig
    from bench.kernels.__main__ import on_gpu
    from deploycc.errors import DeployccError
    from tests.bench import simulation

    simulation.install(folder)
    real_bind = rig.Rig.bind

    def bind(self, plan, *arguments, **options):
        if plan.kernels[0].constants["BLOCK_R"] == 256:
            raise DeployccError("too many resources")
        return real_bind(self, plan, *arguments, **options)

    def clock_of(_, bound):
        find, suppress, _ = bound[0].launcher.plan.kernels
        return lambda: 1 - 0.1 * (find.constants["BLOCK_R"] == 64) * (find.warps == 8) - 0.001 * suppress.warps

    rig.Rig.bind, sweep.clock_of = bind, clock_of
    with rig.gpu_session(timing=True):
        return on_gpu(rig.Rig(folder, toy=True), 86, ("box_nms",), True, folder / "tuned.json")


@no_gpu
def test_a_sweep_records_its_winners_and_then_times_them(tmp_path):
    launch = "BoxNms(float16,float32,int32) 0 "
    before = {"86": {launch + "merge_segments": {"warps": 2}, "Other": {"warps": 1}}, "90": {"Other": {"warps": 2}}}
    (tmp_path / "tuned.json").write_text(json.dumps(before))
    results = simulate(swept, tmp_path)
    assert json.loads((tmp_path / "tuned.json").read_text()) == {
        "86": {launch + "find_candidates": {"pairs": 256, "warps": 8}, "Other": {"warps": 1}},
        "90": before["90"],
    }
    assert ["refused" in trial for trial in results["sweep"][launch + "find_candidates"]] == [False] * 6 + [True] * 3
    assert [*results["timings"]] == [f"box_nms/{load}" for load in LOADS]
    typical = results["timings"]["box_nms/typical"]
    assert [*typical["launches_ms"]] == ["find_candidates", "suppress_class", "merge_segments"]
    assert typical["floor_ms"] > 0 and typical["speedup"] == typical["peer_ms"] / typical["ms"]
