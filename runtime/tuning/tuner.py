"""Chooses what runs a problem: the cached winner, else a race between the candidates, else the heuristic."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from convgen.codegen import planner
from convgen.codegen.errors import SpecError
from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.problem import Problem
from convgen.runtime.base import cache_folder, locks, scopes, settings, torch_internals
from convgen.runtime.base.memo import Memo
from convgen.runtime.calls.call import Call
from convgen.runtime.tuning import backlog, beside_torch, budget
from convgen.runtime.tuning.beside_torch import BesideTorch
from convgen.runtime.tuning.contest import Contest
from convgen.runtime.tuning.entries import Entry, digest

if TYPE_CHECKING:
    from convgen.runtime.gpu.launcher import Launcher

# Two races on one device would spoil each other's times.
_turns: defaultdict[object, locks.Lock] = defaultdict(locks.Lock)
# Whether a variant's values were right, by cache entry and device.
_verdicts: Memo[tuple[str, str, str], bool] = Memo(4096)


@dataclass(frozen=True)
class Choice:
    launcher: "Launcher | None"  # None: PyTorch's operator
    source: str  # heuristic, tuned or cache
    reason: str | None = None  # why PyTorch runs it
    stands: Callable[[], bool] | None = None  # None: for good. Else it is made again once this says no
    beside_torch: BesideTorch | None = None  # with PyTorch's operator: what does the pointwise work around it


def choose(call: Call, problem: Problem, torch_races: bool) -> Choice:
    tuning, account = settings.tuning(call.kernel_device.tunes_by_default), budget.current()
    try:
        return _choose(Contest(call, problem, torch_races), account if tuning else None)
    except SpecError as refusal:
        if not torch_races:
            raise
        return Choice(None, "heuristic", str(refusal))


def foresee(call: Call, problem: Problem) -> bool | None:
    """Whether `auto` would choose a generated kernel, with nothing run. None where only a race can tell."""
    if not call.kernel_device.target.multiplies(problem.dtype):
        return False
    if not torch_internals.is_deterministic():
        contest = Contest(call, problem, torch_races=True)
        # An export turns cuDNN off while it traces, so there the last verdict counts, whoever the rival was.
        is_decided = contest.has_a_verdict if torch.compiler.is_exporting() else contest.is_decided
        if settings.tuning(contest.device.tunes_by_default) and not is_decided:
            return None
        if contest.has_a_verdict:
            return not contest.torch_wins
    return not call.torch_has_it


def _choose(contest: Contest, account: budget.Budget | None) -> Choice:
    """With no `account`, tuning is off."""
    if torch_internals.is_deterministic():  # the entry only rules out what was found faulty
        return _untimed(contest, "results must repeat, so no timing may choose")
    if account is None:
        return _by_the_entry(contest, "tuning is off", checks=False)
    if (capturing := contest.device.capturing()) or scopes.for_a_tracer.is_raised():
        if capturing and not contest.is_decided:
            account.progress.captured()
        return replace(_by_the_entry(contest, "tuning must wait", checks=False), stands=lambda: False)
    if not account.left or contest.is_decided:
        return _by_the_entry(contest, "it was not tuned")
    raced, stands = _advance(contest, account)
    choice = _by_the_entry(contest, "its kernels are still compiling" if stands else "it was not tuned")
    return replace(choice, source="tuned" if raced and choice.source == "cache" else choice.source, stands=stands)


def _advance(contest: Contest, account: budget.Budget) -> tuple[bool, Callable[[], bool] | None]:
    """Races, unless the binaries are not ready and the call can do without them.

    Returns whether it raced, and what tells how long the rest must wait.
    """
    from convgen.runtime.tuning.race import Abandoned

    selects = contest.call.spec.pool is not None and contest.problem.with_extra
    with _turns[contest.call.place], account.spending(contest.device.clock) as left:
        contest.look_up()  # another thread may have raced
        if (turn := (contest.name, contest.rival)) in account.backlog.had_their_turn or contest.is_decided:
            return False, None
        race = contest.race()
        account.progress.begin(contest.name, race.words)
        binaries = account.backlog.build(race.plans, contest.device)
        if settings.tuning_waits() or backlog.were_built(contest.name) or _cannot_switch(selects):
            futures.wait(binaries, min(left(), threading.TIMEOUT_MAX))
        ready, raced = backlog.are_done(binaries) or not left(), False
        if ready or not (contest.has_a_verdict or (contest.rival and contest.call.torch_has_it)):
            try:
                raced = _race(contest, account, left)
            except Abandoned as why:
                warnings.warn(f"convgen could not tune {race.words}, which runs untuned. {why}", stacklevel=2)
                contest.look_up()
                ready = True
    if ready or contest.is_decided or not account.left:
        if not contest.is_decided:
            account.backlog.had_their_turn.add(turn)
        won = contest.has_a_verdict and not (contest.rival and contest.torch_wins)
        account.progress.end(contest.name, won, account.spent)
        return raced, None
    account.progress.put_off()
    backlog.mark_when_built(contest.name, binaries)
    return raced, lambda: not (backlog.are_done(binaries) or _cannot_switch(selects))


def _race(contest: Contest, account: budget.Budget, left: Callable[[], float]) -> bool:
    """Of the processes that meet a bucket together, one races and the others take its result."""
    with cache_folder.turn(contest.name, account.longest_wait):
        contest.look_up()
        if contest.is_decided:
            return False
        race = contest.race()
        contest.entry = race.run(account.backlog.build(race.plans, contest.device), contest.rival, left)
    return True


def _cannot_switch(selects: bool) -> bool:
    """A max pool saves other tensors on PyTorch than on a kernel, and a checkpoint must save the same ones twice."""
    return selects and torch_internals.saved_tensor_hook() is not None


def _by_the_entry(contest: Contest, why_untimed: str, checks: bool = True) -> Choice:
    """`checks` allows a launch, to see the values of a binary that is new."""
    entry = contest.entry
    if entry is None or not contest.has_a_verdict:
        return _untimed(contest, why_untimed)
    if not entry.ranking:
        fault = (
            f"none of {len(entry.candidates)} generated kernels works here (the first: {entry.candidates[0].dropped})"
        )
        if contest.rival:
            return Choice(None, "cache", fault)
        raise SpecError(f'{fault}. Use the "auto" backend, and report this with the output of `convgen doctor`.')
    if contest.rival and contest.torch_wins:
        return Choice(None, "cache", "PyTorch's kernel was as fast", beside_torch=_beside_torch(contest, checks))
    # The winner may not apply to another shape of the bucket. Those behind it have not raced PyTorch.
    for place in range(1 if contest.rival else len(entry.ranking)):
        plan = contest.plan(place)
        if plan and not _is_faulty(entry, plan) and (not checks or _is_right(contest, plan)):
            return Choice(_launcher(contest.call, plan), "cache")
    return _untimed(contest, "the bucket's winner does not suit this shape")


def _beside_torch(contest: Contest, checks: bool) -> BesideTorch | None:
    """Only once its values have been seen."""
    from convgen.runtime.tuning.race import Abandoned

    if not beside_torch.is_worth_it(contest.problem):
        return None
    key = (contest.name, contest.device.model, repr(contest.problem.views))
    with _turns[contest.call.place]:
        if (verdict := _verdicts.get(key)) is None and checks:
            with suppress(Abandoned):
                verdict = _verdicts.keep(key, contest.race().helpers_are_right())
    return BesideTorch(contest.call, contest.problem) if verdict else None


def _is_right(contest: Contest, plan: Plan) -> bool:
    """Another shape can give the winning config another binary, whose values nobody has seen yet."""
    from convgen.runtime.tuning.race import Abandoned

    entry, variant = contest.entry, digest(plan.variant)
    if entry is None or variant == entry.variant or not entry.shape:
        return True
    key = (entry.key, entry.device, variant)
    with _turns[contest.call.place]:
        if (verdict := _verdicts.get(key)) is not None:
            return verdict
        try:
            return _verdicts.keep(key, contest.race().is_right(plan))
        except Abandoned:
            return True  # unchecked, like the heuristic's choice


def _untimed(contest: Contest, why: str) -> Choice:
    """`auto` has no reason to leave PyTorch where that has an operator for the job."""
    if contest.rival and contest.call.torch_has_it:
        return Choice(None, "heuristic", why)
    for plan in planner.candidates(contest.problem, contest.device.target):
        if not (contest.entry and _is_faulty(contest.entry, plan)):
            return Choice(_launcher(contest.call, plan), "heuristic")
    raise SpecError('every generated kernel was found faulty. Use the "auto" backend, and report this.')


def _is_faulty(entry: Entry, plan: Plan) -> bool:
    is_wrong_here = not _verdicts.get((entry.key, entry.device, digest(plan.variant)), True)
    return is_wrong_here or any(one.names(plan) for one in entry.faulty)


def _launcher(call: Call, plan: Plan) -> "Launcher":
    from convgen.runtime.gpu.launcher import Launcher  # it imports Triton

    return Launcher(plan, call.package)
