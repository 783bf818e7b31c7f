"""How long the first four stages of `make gpu` will take, from their real plans and measured compile times.

The device's part is the model of time, with the allowances below for what cannot be counted without a GPU. A real
report has each item's true `seconds`.
"""

import argparse
import heapq
from collections.abc import Sequence

from benchmarks import compile_times
from benchmarks.compile_times import H100
from benchmarks.gpu import ahead, stages
from convgen.codegen.planning import cost
from convgen.codegen.planning.plan import Plan
from convgen.tools import report

GOAL_MINUTES = 20
GPU_WORKERS = 9  # at 8 GiB each
# Allowances, in seconds.
START = 12  # of a process: its imports and its CUDA context
COMMAND = 35  # lost between two commands: a new start, and half an item
COMMAND_SECONDS = 550
LIMITS = 10
CHECK = 0.05  # a plan's first launch, and its comparison
TIMING = 0.02  # the five rounds of a race, but for the launches themselves
PASS = 0.3  # its tensors and expected values, and cuDNN's search
LAYER = 2  # a workload's twelve timings, and its values in float64
SANITIZER = 90
MODEL = 20  # finding its layers, and its eager steps
INDUCTOR_COLD, INDUCTOR_SHARED, INDUCTOR_WARM = 90, 45, 12  # a model; the same after `convert`; one that is cached


def item_seconds(item: str, plans: Sequence[Plan]) -> float:
    kind, on_device = item.partition("/")[0], sum(cost.plan_seconds(plan, H100) for plan in plans)
    races = PASS * len(stages.raced_problems(item)) + (CHECK + TIMING) * len(plans) + 60 * on_device
    return {
        "limits": LIMITS,
        "sanitizer": SANITIZER,
        "warm": INDUCTOR_COLD,
        "bench": races + LAYER,
        "step": races + MODEL + INDUCTOR_WARM + INDUCTOR_SHARED,
    }.get(kind, 3 * PASS + CHECK * len(plans) + on_device)


def rehearse(cores: int, slowdown: float) -> list[tuple[str, int, int, float]]:
    """For each stage: its name, its items, the plans that are compiled for it, and when it ends."""
    first, *later = stages.stages(on_gpu=True)[:4]
    now = 2 * START + LIMITS
    rows = [(first.name, 1, 0, float(now))]
    plans = {item: stages.plans(item, H100) for stage in later for item in stage.items}
    warming = [f"warm/{name}" for name in stages.MODELS]
    # Untimed items are charged to the compilers' cores, as if none of their time were the device's.
    untimed = sum(item_seconds(item, plans.get(item, ())) for item in (*warming, *later[0].items))
    free = [now + START + untimed / cores] * ahead.workers(cores)
    built: dict[str, float] = {}
    for stage in later:
        known, ready = len(built), {}
        for item in stage.items:
            for plan in plans[item]:
                if (key := plan.variant) not in built:
                    built[key] = heapq.heappop(free) + compile_times.seconds(plan) * slowdown
                    heapq.heappush(free, built[key])
            ready[item] = max((built[plan.variant] for plan in plans[item]), default=0)
        start = max(now, *free) if stage.times_the_host else now
        workers = [start + START] * (1 if stage.is_timed else min(cores, GPU_WORKERS))
        for item in stage.items if stage.is_timed else (*warming, *stage.items):
            begin = max(heapq.heappop(workers), ready.get(item, 0))
            heapq.heappush(workers, begin + item_seconds(item, plans.get(item, ())))
        now = max(workers)
        rows.append((stage.name, len(stage.items), len(built) - known, now + COMMAND * (now // COMMAND_SECONDS)))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, default=16, help="default: 16")
    parser.add_argument("--slowdown", type=float, default=1, help="of the compiler, against the stored times")
    arguments = parser.parse_args()
    rows = rehearse(arguments.cores, arguments.slowdown)
    cells = [(name, items, plans, f"{end / 60:.1f}") for name, items, plans, end in rows]
    print(*report.table(("stage", ">items", ">new plans", ">ends at minute"), cells), sep="\n")
    times = compile_times.stored()
    print(f"On {arguments.cores} cores, with compile times of Triton {times['triton']}. No GPU was timed.")
    return int(rows[-1][-1] > 60 * GOAL_MINUTES)


if __name__ == "__main__":
    raise SystemExit(main())
