"""What still holds of an entry that another version of convgen wrote."""

from dataclasses import replace

from convgen.codegen import planner
from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.problem import Problem
from convgen.codegen.planning.target import Target
from convgen.codegen.schedules.helpers import epilogue_grad
from convgen.codegen.specs.epilogue import PLAIN
from convgen.runtime.tuning import old_keys
from convgen.runtime.tuning.entries import Candidate, Entry, digest


def without_changed(entry: Entry, problem: Problem, target: Target) -> Entry:
    """A time or a fault tells of the code that ran. Candidates whose code has changed since are still to race."""
    today = {kernel.name: kernel for kernel in _kernels(problem)}
    changed = {name for name, code in entry.kernels.items() if name not in today or today[name].code != code}
    if not changed:
        return entry

    def current(one: Candidate) -> Candidate:
        plan = planner.plan_like(problem, target, one.schedule, one.config)
        names = {launch.kernel.name for launch in plan.launches} if plan else set()
        # A kernel that was renamed, or that this size does without, may be the one that changed.
        holds = plan and names <= entry.kernels.keys() - changed and plan.config == one.config
        return one if holds else Candidate(one.schedule, one.config)

    kept = replace(entry, candidates=tuple(map(current, entry.candidates)))
    if kept.ranking[:1] == entry.ranking[:1]:
        return kept
    seconds = kept.ranking[0].seconds if kept.ranking else None
    return replace(kept, seconds=seconds, torch_seconds=None, rivals={}, variant="")


def migrated(entry: Entry, key: str, problem: Problem, target: Target) -> Entry:
    """Of format 1 or 2. Its file stays as it is."""
    winner = next(iter(entry.ranking), None)
    plan = winner and planner.plan_like(problem, target, winner.schedule, winner.config)
    variant = digest(plan.variant) if plan and old_keys.variant(plan) == entry.variant else ""
    entry, kernels = replace(entry, key=key, variant=variant), _kernels(problem)
    if not any(kernel.template in old_keys.CHANGED for kernel in kernels):
        return entry
    codes = {kernel.name: "" if kernel.template in old_keys.CHANGED else kernel.code for kernel in kernels}
    return without_changed(replace(entry, kernels=codes), problem, target)


def _kernels(problem: Problem) -> list[Kernel]:
    """An op lists the one that sums for the bias, and not its passes."""
    return [*planner.kernels(problem.task), epilogue_grad.kernel_for(PLAIN)]
