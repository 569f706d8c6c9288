"""Print the compiled-kernel table. With a GPU, also time each op beside its peer and its memory-bandwidth floor."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from bench.gpu import kernel_timings
from bench.gpu.rig import Rig, gpu_session
from bench.kernels import sweep, table
from bench.kernels.workloads import WORKLOADS
from deploycc import machine
from deploycc.cuda import find_gpu
from deploycc.plans import tuning

RESULTS = Path(__file__).parents[1] / "results"
Rows = Mapping[str, Mapping[str, Any]]


def _show(columns: str, rows: Sequence[Sequence[Any]]) -> None:
    shown = Table(*columns.split(","), box=None, pad_edge=False)
    for row in rows:
        shown.add_row(
            *("" if cell is None else f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        )
    Console(width=160, highlight=False).print(shown, "")


def show_table(ops: Rows) -> None:
    notes = [*dict.fromkeys(text for op in ops.values() for row in (op, *op["kernels"]) for text in row["reasons"])]

    def verdict(row: Mapping[str, Any]) -> str:
        marks = "".join(f" ({notes.index(text) + 1})" for text in row["reasons"])
        return row["verdict"] + (f": {', '.join(row['broken'])}{marks}" if row["broken"] else "")

    fields = "kernel warps programs registers stack_bytes spills shared_bytes load_bits store_bits"
    fields += " tensor_core_instructions instructions loop_instructions rounds"
    _show(
        "Op,Kernel,Warps,Programs,Regs,Stack,Spills,Shared,Load,Store,MMA,Code,Loop,Rounds,Verdict",
        [
            [None if at else name, *(row[field] for field in fields.split()), verdict(row)]
            for name, op in ops.items()
            for at, row in enumerate(op["kernels"])
        ],
    )
    _show(
        "Op,Launches,Moved MB,Floor MB,Verdict",
        [[n, op["launches"], op["moved_bytes"] / 1e6, op["floor_bytes"] / 1e6, verdict(op)] for n, op in ops.items()],
    )
    click.echo("\n".join(f"({at + 1}) {text}" for at, text in enumerate(notes)))


def on_gpu(rig: Rig, sm: int, names: tuple[str, ...], tune: bool, tuned: Path = tuning.TABLE) -> dict[str, Any]:
    """A sweep's winners are recorded only after they have all passed together, on every load."""
    trials, winners = {}, {}
    for launch, winner, times in sweep.sweep(rig, [WORKLOADS[name]("typical", rig.toy) for name in names * tune]):
        winners[launch], trials[launch] = winner, times
        click.echo(f"{launch}: {winner or 'the defaults'}", err=True)
    with tuning.tuned({**tuning.choices_for([sm]), **winners}):
        timings = dict(kernel_timings.timings(rig, names))
    if tune:
        sweep.record(tuned, sm, winners)
    rows = []
    for name, row in timings.items():
        rows.append([name, *(row.get(field) for field in ("ms", "floor_ms", "peer_ms", "speedup"))])
        rows += [[f"  {kernel}", time] for kernel, time in row.get("launches_ms", {}).items()]
    _show("Op,ms,Floor ms,Peer ms,Speed-up", rows)
    return {"timings": timings, "sweep": trials}


def _save(name: str, results: Mapping[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(results, indent=1) + "\n")


@click.command(help=__doc__)
@click.option("--only", type=click.Choice([*WORKLOADS]), multiple=True, help="Only these. Nothing is saved in results.")
@click.option("--sweep", "tune", is_flag=True, help="First find this GPU's best tiles and warps, and record them.")
@click.option("--results", type=click.Path(path_type=Path), help="The folder to save in.  [default: bench/results]")
def main(only: tuple[str, ...], tune: bool, results: Path | None) -> None:
    gpu, names, folder = find_gpu(), only or tuple(WORKLOADS), results or (None if only else RESULTS)
    if tune and not gpu:
        raise click.UsageError("A sweep times kernels, so it needs an NVIDIA GPU.")
    if gpu:
        with gpu_session(timing=True):
            measured = on_gpu(Rig(Path()), gpu.sm, names, tune)
        if folder:
            _save("kernel_timings.json", {"hardware": machine.hardware(), **machine.versions(), **measured}, folder)
    with tuning.tuned(tuning.choices_for([table.SM])):
        ops = dict(table.table({name: WORKLOADS[name]("typical", False) for name in names}))
    show_table(ops)
    if folder:
        _save("kernels.json", {"sm": table.SM, "triton": machine.versions()["triton"], "ops": ops}, folder)
    if not gpu:
        click.echo("\nThere is no GPU, so nothing was timed.")
    if faults := table.faults(ops):
        raise click.ClickException("\n".join(["These break a rule for no stated reason:", *faults]))


if __name__ == "__main__":
    main()
