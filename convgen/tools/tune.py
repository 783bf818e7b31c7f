"""`convgen tune`: every shape of a spec into the cache, so that no later call has to."""

import math
from collections.abc import Sequence
from concurrent import futures
from typing import Any

import torch

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs.ops import PASSES
from convgen.codegen.specs.spec import Spec
from convgen.codegen.step import Step, steps
from convgen.runtime.base import cache_folder, settings
from convgen.runtime.gpu import device, faults
from convgen.runtime.tuning import budget
from convgen.runtime.tuning.backlog import Backlog
from convgen.runtime.tuning.contest import Contest
from convgen.tools import machine, report, samples
from convgen.tools.cache import summary
from convgen.tools.report import Report


def tune(specs: Sequence[Spec], passes: Sequence[str] = PASSES, tf32: bool = True) -> Report:
    machine.need_shapes(specs)
    if fault := machine.cache_problem():
        raise SpecError(fault)
    place = machine.kernel_device()
    if place.type != "cuda":
        report.note(
            "No GPU: timing Triton's interpreter, which is slow on large shapes and whose choices serve no GPU."
        )
    every = [step for spec in specs for step in samples.runnable(steps(spec, tf32), place)]
    results, failures = race_all(every, passes, place)

    model = device.device_for(place).model
    rows = [
        (
            *(row["op"], report.shape(row["shape"]), row["pass"], row["choice"]),
            *(report.microseconds(row["seconds"]), report.microseconds(row["torch_seconds"])),
            *(row["schedule"] or "-", report.config(row["config"])),
        )
        for row in results
    ]
    lines = report.table(("op", "shape", "pass", "from", ">us", ">PyTorch us", "schedule", "config"), rows)
    dropped = [(row, one) for row in results for one in row["candidates"] if "dropped" in one]
    lines += [
        f"{row['op']}, {row['pass']}: dropped {one['schedule']} {report.config(one['config'])}: {one['dropped']}"
        for row, one in dropped
    ]
    lines += [*failures, f"Timed on {model}. The choices are in {settings.cache_dir()}."]
    data = {"device": model, "cache": str(settings.cache_dir()), "results": results, "failures": failures}
    return Report(data, lines, failed=bool(failures))


def race_all(
    every: Sequence[Step], passes: Sequence[str], place: torch.device
) -> tuple[list[dict[str, Any]], list[str]]:
    """Each needed pass on its very shape, with every candidate and no budget. Returns the results and the failures."""
    from convgen.runtime.tuning.race import Abandoned  # Triton loads with it, so only now that its mode is set

    wanted = []
    for step in every:
        with blame(step.spec.subject):
            call = samples.call(step, place)
            wanted += [
                (step, name, Contest(call, problem, torch_races=device.kernels_can_race(place)))
                for name, problem in step.needed_problems(passes)
            ]
    backlog = Backlog()
    for _, _, contest in reversed(wanted):  # the compiler takes the latest first
        if not _is_known(contest):
            backlog.build(contest.race().plans, contest.device)

    results, failures = [], []
    try:
        for step, name, contest in report.progress(wanted, "Tuning", len(wanted)):
            subject = f"{step.spec.subject}, {name} of {step.shape}"
            try:
                choice = _race(contest, backlog)
            except Abandoned as why:
                failures.append(f"{subject}: not tuned. {why}")
                continue
            except faults.DeviceLost as why:
                failures.append(f"{subject}: {why} What was tuned so far is kept.")
                break
            assert contest.entry is not None
            entry = contest.entry.against(contest.rival)
            if not (entry.ranking and entry.complete):
                why_not = (
                    "some candidates could not race. Run it again" if entry.ranking else "no generated kernel works"
                )
                failures.append(f"{subject}: {why_not}.")
            form = step.problems(name, step.trains(passes)).index(contest.problem)
            what = {"op": step.spec.name, "shape": list(step.shape), "pass": name, "form": form}
            results.append(what | {"choice": choice, **summary(entry)})
    finally:
        backlog.cancel()
    return results, failures


def _is_known(contest: Contest) -> bool:
    return contest.is_decided and contest.is_of_this_shape and bool(contest.entry and contest.entry.ranking)


def _race(contest: Contest, backlog: Backlog) -> str:
    """Says whether the result was known or is new."""
    with cache_folder.turn(contest.name, budget.LONGEST_WAIT):
        contest.look_up()
        if _is_known(contest):
            return "cache"
        # The first shape speaks for its bucket, and any other gets an entry of its own.
        is_another = contest.entry is not None and not contest.is_of_this_shape
        race = contest.race(contest.keys.exact if is_another else None)
        binaries = backlog.build(race.plans, contest.device)
        futures.wait(binaries)
        contest.entry = race.run(binaries, contest.rival, lambda: math.inf)
    return "tuned"
