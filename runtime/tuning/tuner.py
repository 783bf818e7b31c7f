"""Chooses what runs a problem: the cached winner, else a race between the candidates, else the heuristic."""

import math
import threading
import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from convgen.codegen import planner
from convgen.codegen.errors import SpecError
from convgen.codegen.plan import Plan
from convgen.codegen.problem import Problem
from convgen.codegen.target import Target
from convgen.runtime import cache_folder, scopes, settings, torch_internals
from convgen.runtime.call import Call
from convgen.runtime.memo import Memo
from convgen.runtime.tuning import budget, cache
from convgen.runtime.tuning.entries import Entry, digest

if TYPE_CHECKING:
    from convgen.runtime.launcher import Launcher

# Two races on one device would spoil each other's times.
_turns: defaultdict[object, threading.RLock] = defaultdict(threading.RLock)
# Whether a variant's values were right, by cache entry and device.
_verdicts: Memo[tuple[str, str, str], bool] = Memo(4096)


@dataclass(frozen=True)
class Choice:
    launcher: "Launcher | None"  # None: PyTorch's operator
    source: str  # heuristic, tuned or cache
    reason: str | None = None  # why PyTorch runs it
    provisional: bool = False  # made where tuning was not possible, so the next call chooses again


def choose(call: Call, problem: Problem, torch_races: bool) -> Choice:
    tuning, account = settings.tuning(call.kernel_device.tunes_by_default), budget.current()
    try:
        return _choose(call, problem, torch_races, account if tuning else None)
    except SpecError as refusal:
        if not torch_races:
            raise
        return Choice(None, "heuristic", str(refusal))


def _choose(call: Call, problem: Problem, torch_races: bool, account: budget.Budget | None) -> Choice:
    """With no `account`, tuning is off."""
    device = call.kernel_device
    tuning, keys = account is not None, cache.Keys(problem, device.target.name)
    if torch_internals.is_deterministic():  # the entry only rules out what was found faulty
        entry = None if torch_races and call.torch_has_it else find(keys, device.model, device.target)
        return _untimed(call, problem, torch_races, "results must repeat, so no timing may choose", entry=entry)
    paused = tuning and (device.capturing() or scopes.for_a_tracer.is_raised())
    entry, source = find(keys, device.model, device.target), "cache"
    if account and account.left and not paused and not _settles(entry, torch_races):
        entry, source = _tune_once(call, problem, torch_races, account)
    if entry is None or not _settles(entry, torch_races):
        why = "tuning is off" if not tuning else "tuning must wait" if paused else "it was not tuned"
        return _untimed(call, problem, torch_races, why, paused, entry)
    if entry.seconds is None:
        fault = (
            f"none of {len(entry.candidates)} generated kernels works here (the first: {entry.candidates[0].dropped})"
        )
        if torch_races:
            return Choice(None, source, fault)
        raise SpecError(f'{fault}. Use the "auto" backend, and report this with the output of `convgen doctor`.')
    if torch_races and entry.torch_wins:
        return Choice(None, source, "PyTorch's kernel was as fast")
    # The winner may not apply to another shape of the bucket. Those behind it have not raced PyTorch.
    for candidate in entry.ranking[: 1 if torch_races else None]:
        plan = planner.plan_like(problem, device.target, candidate.schedule, candidate.config)
        if plan and (not tuning or paused or _is_right(call, problem, plan, entry)):
            return Choice(_launcher(call, plan), source, provisional=paused)
    return _untimed(call, problem, torch_races, "the bucket's winner does not suit this shape", paused, entry)


def foresee(call: Call, problem: Problem) -> bool | None:
    """Whether `auto` would choose a generated kernel, with nothing run. None where only a race can tell."""
    device = call.kernel_device
    if not torch_internals.is_deterministic():
        entry = find(cache.Keys(problem, device.target.name), device.model, device.target)
        if entry and _settles(entry, torch_races=True):
            return entry.seconds is not None and not entry.torch_wins
        if settings.tuning(device.tunes_by_default):
            return None
    return not call.torch_has_it


def find(keys: cache.Keys, model: str, target: Target) -> Entry | None:
    entry = cache.read(keys.exact, model) or cache.read(keys.bucket, model)
    return entry or cache.read(keys.of_format_1(planner.candidates(keys.problem, target)), model)


def tune(call: Call, problem: Problem, torch_races: bool) -> tuple[Entry, str]:
    """For `convgen tune`: this very shape, with every candidate. Also says whether that was known or is new."""
    from convgen.runtime.tuning.race import Race

    device = call.kernel_device
    keys = cache.Keys(problem, device.target.name)
    with cache_folder.turn(cache.name(keys.bucket, device.model), budget.LONGEST_WAIT):
        known, shared = find(keys, device.model, device.target), cache.read(keys.bucket, device.model)
        own = known is not None and known.shape in ([], list(problem.x.shape))
        if known and own and known.complete and known.ranking and _settles(known, torch_races):
            return known, "cache"
        first = (shared is None or shared.shape == list(problem.x.shape)) and not (known and known.key == keys.exact)
        plans = planner.candidates(problem, device.target)
        entry = Race(call, problem).run(keys.bucket if first else keys.exact, plans, torch_races, lambda: math.inf)
        cache.write(entry)
    return entry, "tuned"


def _settles(entry: Entry | None, torch_races: bool) -> bool:
    return entry is not None and not (torch_races and entry.seconds is not None and entry.torch_seconds is None)


def _tune_once(call: Call, problem: Problem, torch_races: bool, account: budget.Budget) -> tuple[Entry | None, str]:
    """Of the threads and processes that meet a bucket together, one races and the others take its result."""
    from convgen.runtime.tuning.race import Abandoned, Race

    device = call.kernel_device
    keys = cache.Keys(problem, device.target.name)
    with (
        _turns[call.place],
        account.spending(device.clock) as left,
        cache_folder.turn(cache.name(keys.bucket, device.model), account.longest_wait),
    ):
        known = find(keys, device.model, device.target)
        if _settles(known, torch_races) or not left():
            return known, "cache"
        race, key = Race(call, problem), keys.exact if known and known.key == keys.exact else keys.bucket
        account.announce(race.words)
        try:
            entry = race.run(key, planner.candidates(problem, device.target), torch_races, left)
        except Abandoned as why:
            warnings.warn(f"convgen could not tune {race.words}, which runs untuned. {why}", stacklevel=2)
            return known, "cache"
        cache.write(entry)
    return entry, "tuned"


def _is_right(call: Call, problem: Problem, plan: Plan, entry: Entry) -> bool:
    """Another shape can give the winning config another binary, whose values nobody has seen yet."""
    from convgen.runtime.tuning.race import Abandoned, Race

    variant = digest(plan.variant)
    if variant == entry.variant or not entry.shape:
        return True
    key = (entry.key, entry.device, variant)
    with _turns[call.place]:
        if (verdict := _verdicts.get(key)) is not None:
            return verdict
        try:
            return _verdicts.keep(key, Race(call, problem).fault(plan) is None)
        except Abandoned:
            return True  # unchecked, like the heuristic's choice


def _untimed(
    call: Call, problem: Problem, torch_races: bool, why: str, provisional: bool = False, entry: Entry | None = None
) -> Choice:
    """`auto` has no reason to leave PyTorch where that has an operator for the job."""
    if torch_races and call.torch_has_it:
        return Choice(None, "heuristic", why, provisional)
    dropped = [(one.schedule, one.config) for one in (entry.candidates if entry else ()) if one.dropped]
    for plan in planner.candidates(problem, call.kernel_device.target):
        wrong = entry is not None and not _verdicts.get((entry.key, entry.device, digest(plan.variant)), True)
        if (plan.schedule, plan.config) not in dropped and not wrong:
            return Choice(_launcher(call, plan), "heuristic", provisional=provisional)
    raise SpecError('every generated kernel was found faulty. Use the "auto" backend, and report this.')


def _launcher(call: Call, plan: Plan) -> "Launcher":
    from convgen.runtime.launcher import Launcher  # it imports Triton

    return Launcher(plan, call.package)
