"""Chooses what runs a problem: the cached winner, else a race between the candidates, else the heuristic."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from convgen.codegen import planner
from convgen.codegen.errors import SpecError
from convgen.codegen.plan import Plan
from convgen.codegen.problem import Problem
from convgen.runtime import cache, device, settings
from convgen.runtime.call import Call
from convgen.runtime.trial import Trial

if TYPE_CHECKING:
    from convgen.runtime.launcher import Launcher

NOISE = 0.03  # PyTorch keeps a pass unless it is beaten by more than this share
_WRONG = "wrong values"


@dataclass(frozen=True)
class Choice:
    launcher: "Launcher | None"  # None: PyTorch's operator
    source: str  # heuristic, tuned or cache
    provisional: bool = False  # made where tuning was not possible, so the next call chooses again


def choose(call: Call, problem: Problem, torch_races: bool) -> Choice:
    from convgen.runtime.launcher import Launcher

    place = device.device_for(call.place)
    tuning, source = settings.tuning(place.tunes_by_default), "cache"
    try:
        plans, entry = planner.candidates(problem, place.target), cached(call, problem, torch_races)
        if entry is None and tuning and not place.capturing():
            entry, source = tune(call, problem, torch_races), "tuned"
    except torch.OutOfMemoryError:
        entry, tuning = None, False  # the trial's tensors did not fit, though the call's own may
    except SpecError:
        if not torch_races:
            raise
        return Choice(None, "tuned")
    if entry is None:
        # Untimed, `auto` has no reason to leave PyTorch where that has an operator for the job.
        native = torch_races and call.torch_has_it
        return Choice(None if native else Launcher(plans[0], call.package), "heuristic", provisional=tuning)
    if torch_races and torch_wins(entry):
        return Choice(None, source)
    return Choice(Launcher(entry.winner(plans) or plans[0], call.package), source)


def cached(call: Call, problem: Problem, torch_races: bool) -> cache.Entry | None:
    place = device.device_for(call.place)
    plans = planner.candidates(problem, place.target)
    entry = cache.read(cache.key(problem, plans, place.target.name), place.model)
    usable = entry and entry.winner(plans) and not (torch_races and entry.torch_seconds is None)
    return entry if usable else None


def torch_wins(entry: cache.Entry) -> bool:
    return entry.torch_seconds is not None and entry.torch_seconds * (1 - NOISE) <= entry.seconds


def tune(call: Call, problem: Problem, torch_races: bool) -> cache.Entry:
    """Times the candidates on tensors of its own and stores the winner. One with wrong values cannot win."""
    from convgen.runtime.launcher import Launcher

    place = device.device_for(call.place)
    plans = planner.candidates(problem, place.target)
    words = f"{call.spec.op} {call.geometry.swap(problem.pass_name)} of {call.geometry.input_shape} {problem.dtype}"
    with place.guard(), torch.no_grad(), torch.autocast(call.place.type, enabled=False):
        trial = Trial(call, problem)
        results = [_result(trial, plan, place) for plan in plans]
        if any(result.get("dropped", "").startswith(_WRONG) for result in results):
            warnings.warn(f"convgen dropped a kernel with {_WRONG} for {words}. Please report it.", stacklevel=2)
        best = _fastest(results)
        seconds, torch_seconds = best["seconds"], None
        if torch_races:
            # Against PyTorch, what the host spends on launching and allocating counts too.
            launcher, like = Launcher(plans[results.index(best)], call.package), trial.operands[problem.source.buffer]
            on_torch = partial(call.on_torch, problem.pass_name, trial.operands, problem.epilogue, problem.with_extra)
            on_torch()
            torch_seconds = float(place.seconds(on_torch, with_host=True))

            def as_a_call() -> None:
                with place.guard():
                    launcher(trial.operands | call.results(problem.pass_name, like, problem.with_extra))

            seconds = float(place.seconds(as_a_call, with_host=True))
    entry = cache.Entry(words, place.model, best["schedule"], best["config"], seconds, torch_seconds, results)
    cache.write(cache.key(problem, plans, place.target.name), entry)
    return entry


def _result(trial: Trial, plan: Plan, place: device.Device) -> dict[str, Any]:
    from convgen.runtime.launcher import Launcher

    result: dict[str, Any] = {"schedule": plan.schedule, "config": dict(plan.config)}
    try:
        launcher = Launcher(plan, trial.call.package)
        error = trial.error(launcher)
        if not error <= 1:
            return result | {"dropped": f"{_WRONG}: {error:.3g} times the tolerance"}
        return result | {"seconds": float(place.seconds(partial(launcher, trial.tensors), with_host=False))}
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton's compiler fails in many types, and one config must not end the call
        return result | {"dropped": f"{type(failure).__name__}: {str(failure)[-300:]}"}


def _fastest(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    best = min(results, key=lambda result: result.get("seconds", math.inf))
    if "seconds" not in best:
        raise SpecError(
            f"none of {len(results)} generated kernels works on this device (the first: {best['dropped']}). "
            'Use the "auto" backend, and report this with the output of `convgen doctor`.'
        )
    return best
