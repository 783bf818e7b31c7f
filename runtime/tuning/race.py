"""One race: each candidate compiled, checked and timed, and the fastest of them set against PyTorch."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from convgen.codegen.plan import Plan
from convgen.codegen.problem import Problem
from convgen.runtime.call import Call
from convgen.runtime.launcher import Launcher
from convgen.runtime.tuning import budget, cache
from convgen.runtime.tuning.entries import Candidate, Entry, digest
from convgen.runtime.tuning.trial import Trial

_WRONG = "wrong values"
_PASSING = (torch.OutOfMemoryError, MemoryError, OSError)  # they tell of the moment, not of the candidate


class Abandoned(Exception):
    """The race could not be run, which says nothing about its candidates."""


class Race:
    """On tensors of its own, outside the caller's autograd and autocast."""

    def __init__(self, call: Call, problem: Problem) -> None:
        self.call, self.problem, self.device = call, problem, call.kernel_device
        pass_name, layout = call.geometry.swap(problem.pass_name), "last" if problem.source.channels_last else "first"
        sizes = f"{call.geometry.input_shape} {problem.dtype}, channels {layout}"
        weight = f", weight {call.geometry.weight}" if call.geometry.weight else f", window {problem.window.sizes}"
        self.words = f"{call.spec.op} {pass_name} of {sizes}{weight}"

    def run(self, key: str, plans: Sequence[Plan], torch_races: bool, left: Callable[[], float]) -> Entry:
        """`left` gives the seconds of budget that remain. The race goes on past it only to find a plan that works."""
        binaries = self.device.compile(plans)
        try:
            with self._trial() as trial:
                candidates = list(self._candidates(trial, plans, binaries, left))
                gpu = [self.device.target.name, self.device.target.multiprocessors, self.device.target.shared_bytes]
                entry = Entry(key, self.words, self.device.model, tuple(candidates), None, None, gpu=gpu)
                entry = replace(entry, shape=list(self.problem.x.shape), versions=cache.versions())
                if not entry.ranking:
                    if not entry.complete:
                        raise Abandoned("no candidate had the memory, disk or time that it needed")
                    return entry
                winner = plans[candidates.index(entry.ranking[0])]
                entry = replace(entry, seconds=entry.ranking[0].seconds, variant=digest(winner.variant))
                return replace(entry, **self._against_torch(trial, winner)) if torch_races else entry
        finally:
            for binary in binaries:
                binary.cancel()

    def fault(self, plan: Plan) -> str | None:
        """Checks one plan's values, and times nothing."""
        with self._trial() as trial:
            return self._fault(trial, plan)

    @contextmanager
    def _trial(self) -> Iterator[Trial]:
        try:
            with (
                self.device.guard(),
                torch.no_grad(),
                torch.autocast(self.call.place.type, enabled=False),
            ):
                yield Trial(self.call, self.problem)
        except (RuntimeError, MemoryError, OSError) as error:  # cuDNN has several ways to say that memory ran out
            raise Abandoned(_reason(error)) from None

    def _candidates(
        self, trial: Trial, plans: Sequence[Plan], binaries: Sequence[Future[Any]], left: Callable[[], float]
    ) -> Iterator[Candidate]:
        deadline = None  # the clock starts when there is a plan to fall back on
        for plan, binary in zip(plans, binaries, strict=True):
            candidate = Candidate(plan.schedule, dict(plan.config))
            patience = None if deadline is None else deadline - self.device.clock()
            try:
                if patience is None or patience > 0:
                    failure = binary.result(None if patience is None or patience > 1e6 else patience)
                    candidate = self._timed(trial, plan, candidate, failure)
            except _PASSING:  # so is the TimeoutError of a compiler that is still at work
                pass
            if deadline is None and candidate.seconds is not None:
                deadline = self.device.clock() + left() * budget.SHARE
            yield candidate

    def _timed(self, trial: Trial, plan: Plan, candidate: Candidate, failure: str | None) -> Candidate:
        if fault := failure or self._fault(trial, plan):
            return replace(candidate, dropped=fault[-300:])
        run = partial(Launcher(plan, self.call.package), trial.tensors)
        return replace(candidate, seconds=float(self.device.seconds(run, with_host=False)))

    def _fault(self, trial: Trial, plan: Plan) -> str | None:
        try:
            error = trial.error(Launcher(plan, self.call.package))
        except _PASSING:
            raise
        except Exception as failure:  # Triton fails in many types, and one config must not end the call
            if "out of memory" in str(failure).lower():  # as Triton's driver says it
                raise MemoryError(str(failure)) from None
            return _reason(failure)
        if error <= 1:
            return None
        warnings.warn(f"convgen dropped a kernel with {_WRONG} for {self.words}. Please report it.", stacklevel=2)
        return f"{_WRONG}: {error:.3g} times the tolerance"

    def _against_torch(self, trial: Trial, winner: Plan) -> dict[str, Any]:
        """Here what the host spends on allocating, launching and autograd counts too."""
        call, problem, launcher = self.call, self.problem, Launcher(winner, self.call.package)
        like = trial.operands[problem.source.buffer]

        def launch() -> None:
            with self.device.guard():
                launcher(trial.tensors | call.results(problem.pass_name, like, problem.with_extra))

        def as_a_call() -> None:
            _Node.apply(launch)

        on_torch = partial(call.on_torch, problem.pass_name, trial.operands, problem.epilogue, problem.with_extra)
        on_torch()
        as_a_call()
        times: dict[str, Callable[[], object]] = {"torch_seconds": on_torch, "seconds": as_a_call}
        return {name: float(self.device.seconds(run, with_host=True)) for name, run in times.items()}


class _Node(torch.autograd.Function):
    """The cost of a Python node in autograd's graph, which PyTorch's own operator does without."""

    @staticmethod
    def forward(_: Any, launch: Callable[[], None]) -> None:
        launch()


def _reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[-250:]}"
