"""The compiled-kernel table: what each launch of each workload is on an H100, and a verdict. It needs no GPU."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from bench.kernels import machine_code
from bench.kernels.work import Step, Work
from deploycc.plans.builder import ceil_div as cdiv
from deploycc.plans.compile import compile_plans
from deploycc.plans.schema import Plan

SM, MULTIPROCESSORS = 90, 132
SHORT = 2000  # Instructions of one warp: a few microseconds, which is about what a launch costs anyway.
MOST_ROUNDS, MOST_LAUNCHES, MOST_SHARED_BYTES = 32, 8, 48 * 1024
SPARE_BYTES = 8e6  # They cost an H100 less than one launch.


def _ranking(k: int) -> int:
    return cdiv(3 * k // 2, 256)


def _pasting(a: Any) -> int:
    """For a mask over a quarter of a 1080 x 1920 image. A polygon's edges are a loop inside this one."""
    return cdiv(1080 * 1920 // 4, a.grid[0] * a.BLOCK * a.ROW_ALIGNMENT)


# The rounds of one program's longest loop, from a launch's constants, arguments and `grid`. Where the data decide,
# it is the most for any input, unless a comment says otherwise. A kernel that loops must have an entry.
ROUNDS: dict[str, Callable[[Any], int]] = {
    "group_maxima": lambda a: cdiv(a.heights * a.widths * a.A, a.DEPTH * a.GROUPS),
    "find_floor": lambda a: a.GROUPS // 256,
    "rank_and_decode": lambda a: _ranking(a.K),  # These three: for the usual 1.5 K values that reach the floor.
    "write_top": lambda a: _ranking(a.K),
    "rank_candidates": lambda a: _ranking(a.TOP),
    "sweep": lambda a: 4 * cdiv(a.K, a.BLOCK),  # For blocks that settle in four steps.
    "merge_segments": lambda a: a.SEARCH_STEPS * cdiv(a.SEGMENTS, a.BLOCK_SEGMENTS),
    "suppress_class": lambda a: a.K,
    "suppress_shared": lambda a: a.K,
    "pyramid_roi_align": lambda a: a.SAMPLES**2 if a.SAMPLES and a.MODE < 3 else 25,  # Else, a level's largest box.
    "measure_masks": lambda a: cdiv(a.N, a.SHARERS * a.BLOCK_MASKS),
    "write_masks": lambda a: 5,  # SOLO's levels.
    "mask_overlaps": lambda a: cdiv(a.words // 2, a.BLOCK_WORDS),  # For masks that share half of the rows.
    "write_detections": lambda a: cdiv(a.TOP, 256),
    "assign_pixels": lambda a: a.STRIDE,
    "measure_segments": lambda a: 8,  # For 8 segments in a tile.
    "find_peaks": lambda a: cdiv(512, a.ROWS * a.BANDS) * cdiv(512, a.COLUMNS),  # For a box of 512 x 512.
    "list_candidates": lambda a: cdiv(a.n, a.BLOCK),
    "sort_candidates": lambda a: cdiv(1000, 256) * cdiv(1000, a.grid[1] * a.BLOCK),  # These two: 1000 in a class.
    "keep_boxes": lambda a: cdiv(1000, a.BLOCK),
    "write_selected": lambda a: cdiv(a.grid[0], a.BLOCK),
    "resize_pad": lambda a: 4,  # Pillow's taps when it enlarges. They grow with the ratio of areas when it shrinks.
    "find_windows": _pasting,
    "paste_masks": _pasting,
    "place_boxes": lambda a: cdiv(a.EXTENT * (3 if a.FORM == 6 else 1), a.POINTS),  # Keypoints have three values.
}

_GREEDY = (
    "Greedy NMS is serial within a class, and classes run side by side. A round keeps one box, so only a class that "
    "fills all K results takes K rounds."
)
_SWEEP = "Overlaps come from a launch that fills the GPU. What is left is serial, and ends once enough boxes are kept."
_RANKING = "Only for a K of 6000. The programs fill the GPU, so shorter ones would be no faster."
# Why a launch, or a whole op, may break a rule.
REASONS: Mapping[tuple[str, str], str] = {
    **{(kernel, rule): _GREEDY for kernel in ("suppress_class", "suppress_shared") for rule in ("rounds", "programs")},
    ("sweep", "programs"): _SWEEP,
    ("sweep", "rounds"): _SWEEP,
    ("find_floor", "rounds"): _RANKING,
    ("rank_and_decode", "rounds"): _RANKING,
    ("list_candidates", "programs"): "There is a program for each class, which makes one pass over its scores.",
    ("keep_boxes", "programs"): "Greedy NMS is serial within a class. A round settles 64 candidates.",
    ("MaskNms", "launches"): "Each launch needs all the results of the one before, and nine of the twelve are short.",
}


def _wide(step: Step) -> tuple[bool, bool]:
    """Whether a launch is meant to load, and to store, 128 bits at a time. Its other tensors are small or sparse."""
    if step.name == "pyramid_roi_align":
        return step.integers["IN_GROUP"] > 1, step.integers["OUT_GROUP"] > 1
    return step.name in ("measure_masks", "write_masks", "assign_pixels"), step.name in ("write_masks", "paste_masks")


def _verdict(name: str, holds: Mapping[str, bool]) -> dict[str, Any]:
    broken = [rule for rule, held in holds.items() if not held]
    faults = [rule for rule in broken if (name, rule) not in REASONS]
    reasons = [*dict.fromkeys(REASONS[name, rule] for rule in broken if rule not in faults)]
    return {"verdict": "fault" if faults else "explained" if broken else "clean", "broken": broken, "reasons": reasons}


def launch_row(step: Step) -> dict[str, Any]:
    code, programs = machine_code.read(step.kernel.images[SM]), math.prod(step.grid)
    known = step.name in ROUNDS or not code.loop_instructions
    rounds = 1
    if known and code.loop_instructions:
        rounds = ROUNDS[step.name](SimpleNamespace(**step.integers, grid=step.grid))
    loads, stores = _wide(step)
    # Masks that are made by a product in FP16.
    multiplies = step.integers.get("KIND") == 2 and step.kernel.signature["maps"][0].startswith("*fp16")
    holds = {
        "spills": not code.stack_bytes and not code.spills,
        "shared": code.shared_bytes <= MOST_SHARED_BYTES,
        "width": (code.load_bits == 128 or not loads) and (code.store_bits == 128 or not stores),
        "tensor cores": code.tensor_core_instructions > 0 or not multiplies,
        "programs": programs >= MULTIPROCESSORS or code.instructions + (rounds - 1) * code.loop_instructions <= SHORT,
        "rounds": known and rounds <= MOST_ROUNDS,
    }
    figures = {"warps": step.kernel.warps, "programs": programs, **code._asdict(), "rounds": rounds}
    return {"kernel": step.name, **figures, **_verdict(step.name, holds)}


def _op_row(work: Work, plans: Sequence[Plan]) -> dict[str, Any]:
    steps = [*work.steps(plans)]
    moved, floor = round(sum(sum(step.touched.values()) for step in steps)), work.floor_bytes(plans)
    holds = {"launches": len(steps) <= MOST_LAUNCHES, "bytes": moved <= 2 * floor + SPARE_BYTES}
    figures = {"launches": len(steps), "moved_bytes": moved, "floor_bytes": floor}
    return {**figures, **_verdict(plans[0].op, holds), "kernels": [*map(launch_row, steps)]}


def table(works: Mapping[str, Work]) -> Iterator[tuple[str, dict[str, Any]]]:
    plans = {name: work.plans() for name, work in works.items()}
    compiled = iter(compile_plans([plan for each in plans.values() for plan in each], [SM]))
    for name, work in works.items():
        yield name, _op_row(work, [next(compiled) for _ in plans[name]])


def faults(rows: Mapping[str, Mapping[str, Any]]) -> list[str]:
    return [
        f"{name} {row.get('kernel', 'as a whole')}: {', '.join(row['broken'])}"
        for name, op in rows.items()
        for row in (op, *op["kernels"])
        if row["verdict"] == "fault"
    ]
