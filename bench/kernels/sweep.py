"""Try every tile size and number of warps that each launch offers, and keep the fastest for this GPU."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from bench.gpu.plans import load_plans
from bench.gpu.rig import Rig
from bench.kernels.timing import clock_of
from bench.kernels.work import Work
from deploycc.errors import DeployccError
from deploycc.plans.compile import compile_plans
from deploycc.plans.schema import Plan
from deploycc.plans.tuning import Choices, tuned

MARGIN = 0.01  # The share of an op's time that a choice must save to displace the one in use.
# An engine also holds each kernel for other GPUs, and sm 75 has the least shared memory.
_OLDEST, _ITS_SHARED_BYTES = 75, 64 * 1024

Choice = Mapping[str, int]


def _plans(work: Work, choices: Choices) -> Sequence[Plan]:
    """With only the variant that is timed, and its kernels."""
    with tuned(choices):
        return [_only(plan, work.variant) for plan in work.plans()]


def _only(plan: Plan, variant: int) -> Plan:
    used = [launch.kernel for launch in plan.variants[variant].launches]
    kernels = tuple(kernel if at in used else plan.kernels[used[0]] for at, kernel in enumerate(plan.kernels))
    return plan.model_copy(update={"kernels": kernels})


def offers(work: Work, choices: Choices) -> dict[str, dict[str, tuple[int, ...]]]:
    """The options of each launch of the work's variant."""
    with tuned(choices) as tuning:
        work.plans()
    return {launch: options for launch, options in tuning.offered.items() if launch.split()[1] == str(work.variant)}


def candidates(work: Work, launch: str) -> Iterator[Choice]:
    """The defaults come first. The warps on offer can depend on the tile."""
    tiles = {name: options for name, options in offers(work, {})[launch].items() if name != "warps"}
    for values in itertools.product(*tiles.values()):
        tile = dict(zip(tiles, values, strict=True))
        yield from ({**tile, "warps": warps} for warps in offers(work, {launch: tile})[launch]["warps"])


def _fit(works: Sequence[Work], choices: Choices) -> bool:
    plans = compile_plans([plan for work in works for plan in _plans(work, choices)], [_OLDEST])
    return all(kernel.images[_OLDEST].shared_bytes <= _ITS_SHARED_BYTES for plan in plans for kernel in plan.kernels)


def _trial(rig: Rig, work: Work, choices: Choices) -> dict[str, Any]:
    """A choice that cannot be compiled or launched drops out. A wrong result is a fault, and ends the sweep."""
    try:
        bound, outputs = work.bind(rig, _plans(work, choices))
    except DeployccError as error:
        return {"refused": str(error).strip().splitlines()[-1]}
    work.check(outputs)
    return rig.race({"ms": clock_of(rig, bound)}, 0.01)


def sweep(rig: Rig, works: Sequence[Work]) -> Iterator[tuple[str, Choice, list[dict[str, Any]]]]:
    """Each launch, its winner or nothing if the defaults stand, and the trials, on the first work that has it."""
    sharing: dict[str, list[Work]] = {}
    for work in works:
        for launch in offers(work, {}):
            sharing.setdefault(launch, []).append(work)
    options = {launch: [*candidates(users[0], launch)] for launch, users in sharing.items()}
    every = [_plans(sharing[launch][0], {launch: choice}) for launch in options for choice in options[launch]]
    with suppress(DeployccError):  # Its trial then finds the one that fails.
        load_plans([plan for plans in every for plan in plans])
    for launch, users in sharing.items():
        trials = [{"choice": choice, **_trial(rig, users[0], {launch: choice})} for choice in options[launch]]
        assert "ms" in trials[0], f"{launch} does not run with its defaults: {trials[0]}"
        faster = [trial for trial in trials if trial.get("ms", math.inf) < (1 - MARGIN) * trials[0]["ms"]]
        ranked = (trial["choice"] for trial in sorted(faster, key=lambda trial: trial["ms"]))
        yield launch, next((choice for choice in ranked if _fit(users, {launch: choice})), {}), trials


def record(table: Path, sm: int, winners: Choices) -> None:
    """Other launches and architectures keep their entries. A launch whose defaults won has none."""
    entries = json.loads(table.read_text())
    entries[str(sm)] = {launch: choice for launch, choice in (entries.get(str(sm), {}) | winners).items() if choice}
    table.write_text(json.dumps(entries, indent=2, sort_keys=True) + "\n")
