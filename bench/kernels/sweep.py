"""Try every tile size and number of warps that each launch offers, and keep the fastest for this GPU."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bench.gpu.rig import Rig, compile_once, load_plans
from bench.kernels.timing import clock_of
from bench.kernels.work import Work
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


def _fits(plans: Sequence[Plan], sm: int) -> bool:
    return all(kernel.images[sm].shared_bytes <= _ITS_SHARED_BYTES for plan in plans for kernel in plan.kernels)


def _trial(rig: Rig, works: Sequence[Work], choices: Choices) -> float:
    """The total time of these works, each of which must be right."""
    total = 0.0
    for work in works:
        bound, outputs = work.bind(rig, _plans(work, choices))
        work.check(outputs)
        total += rig.race({"ms": clock_of(rig, bound)}, 0.01)["ms"]
    return total


def sweep(rig: Rig, works: Sequence[Work]) -> Iterator[tuple[str, Choice, dict[str, Any]]]:
    """Each launch, its winner, and the times. Works that share a launch's entry are timed together."""
    sharing: dict[str, list[Work]] = {}
    for work in works:
        for launch in offers(work, {}):
            sharing.setdefault(launch, []).append(work)
    options = {launch: [*candidates(users[0], launch)] for launch, users in sharing.items()}
    load_plans(
        [
            plan
            for launch, users in sharing.items()
            for work, choice in itertools.product(users, options[launch])
            for plan in _plans(work, {launch: choice})
        ]
    )
    for launch, users in sharing.items():
        times = [_trial(rig, users, {launch: choice}) for choice in options[launch]]
        winner = options[launch][0]
        for time, at in sorted(zip(times, itertools.count(), strict=False)):
            if time > (1 - MARGIN) * times[0]:
                break
            plans = [plan for work in users for plan in _plans(work, {launch: options[launch][at]})]
            if _fits(compile_once(plans, _OLDEST), _OLDEST):
                winner = options[launch][at]
                break
        trials = [{**choice, "ms": time} for choice, time in zip(options[launch], times, strict=True)]
        yield launch, {} if winner is options[launch][0] else winner, {"trials": trials}


def record(table: Path, sm: int, winners: Choices) -> None:
    """Other launches and architectures keep their entries. A launch whose defaults won has none."""
    entries = json.loads(table.read_text())
    entries[str(sm)] = {launch: choice for launch, choice in (entries.get(str(sm), {}) | winners).items() if choice}
    table.write_text(json.dumps(entries, indent=2, sort_keys=True) + "\n")
