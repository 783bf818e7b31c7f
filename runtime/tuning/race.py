"""One race: each candidate compiled, checked and timed, and the fastest of them set against PyTorch."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from convgen.codegen import planner
from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.problem import Problem
from convgen.runtime.base import cache_folder
from convgen.runtime.base.tensors import Tensors
from convgen.runtime.calls.call import Call
from convgen.runtime.gpu import faults
from convgen.runtime.gpu.launcher import Launcher
from convgen.runtime.tuning import beside_torch, budget, cache
from convgen.runtime.tuning.backlog import Binaries
from convgen.runtime.tuning.beside_torch import BesideTorch
from convgen.runtime.tuning.entries import FAULTED, Candidate, Entry, digest
from convgen.runtime.tuning.trial import Trial

_WRONG = "wrong values"


class Abandoned(Exception):
    """The race could not be run, which says nothing about its candidates."""


class _Dropped(Exception):
    """The plan in hand cannot be used."""


class _Wrong(_Dropped):
    """It gave wrong values."""


class Race:
    """On tensors of its own, outside the caller's autograd and autocast. It goes on from where `known` ended."""

    def __init__(self, call: Call, problem: Problem, key: str, known: Entry | None) -> None:
        self.call, self.problem, self.device, self._key = call, problem, call.kernel_device, key
        self.words = words(call, problem)
        self._plans = planner.candidates(problem, self.device.target)
        self._known = known
        # Times on another size of the bucket cannot be set beside new ones.
        self._same_shape = known is not None and known.was_timed_on(problem.x.shape)
        self._results = [self._earlier(plan) for plan in self._plans]
        # A fault stays on record even where this size has no such candidate.
        self._results += [one for one in (known.faulty if known else ()) if one not in self._results]
        timed = [index for index, one in enumerate(self._results) if one.seconds is not None]
        leader = [min(timed, key=lambda index: self._results[index].seconds or 0)] if timed else []
        self._runners = [index for index, one in enumerate(self._results) if one.is_open] + leader
        # Where only the rival is new, the winner on another size races it here, and the ranking stands.
        self._rematch: Plan | None = None
        if known and known.key == key and known.complete and known.ranking and not self._same_shape:
            winner = known.ranking[0]
            self._rematch = planner.plan_like(problem, self.device.target, winner.schedule, winner.config)

    @property
    def plans(self) -> list[Plan]:
        """Those that may have to run: the untimed ones, best guess first, and the fastest so far."""
        return [self._rematch] if self._rematch else [self._plans[index] for index in self._runners]

    def run(self, binaries: Binaries, rival: str | None, left: Callable[[], float]) -> Entry:
        """Times the plans whose `binaries` are ready, and stores what it found. PyTorch races if `rival` names it.

        `left` gives the seconds of budget that remain. The race waits for a binary, or goes past the budget, only
        to find a plan that works.
        """
        if self._rematch and self._known and rival:
            return self._run_rematch(self._known, self._rematch, rival)
        before = list(self._results)
        try:
            with self._trial() as trial:
                trouble = self._time_candidates(trial, binaries, left)
                entry = self._entry()
                if trouble and not entry.ranking:
                    raise Abandoned(trouble)
                if rival and entry.ranking:
                    entry = self._against_torch(trial, entry, self._winner(entry), rival)
        except Abandoned:
            if self._results != before:  # above all, a kernel that was found wrong must not be forgotten
                cache.write(self._entry())
            raise
        if trouble:
            cache_folder.warn_once(f"convgen left some kernels for {self.words} to a later process. {trouble}", "race")
        cache.write(entry)
        return entry

    def _time_candidates(self, trial: Trial, binaries: Binaries, left: Callable[[], float]) -> str | None:
        """Returns the machine's trouble, if that kept any from racing."""
        deadline, trouble = math.inf, None
        for index, binary in zip(self._runners, binaries, strict=True):
            has_a_plan = any(one.seconds is not None for one in self._results)
            is_late = has_a_plan and not (binary.done() and self.device.clock() < deadline)
            if is_late or binary.cancelled() or not self._results[index].is_open:
                continue
            trouble = self._try(index, trial, binary) or trouble
            if deadline == math.inf and self._results[index].seconds:
                deadline = self.device.clock() + left() * budget.SHARE
        return trouble

    def _run_rematch(self, known: Entry, winner: Plan, rival: str) -> Entry:
        with self._trial() as trial:
            entry = self._against_torch(trial, known, winner, rival)
        cache.write(entry := self._signed(entry, [winner]))
        return entry

    def is_right(self, plan: Plan) -> bool:
        """Checks the values of one plan, which `known` has timed on another size."""
        with self._trial() as trial:
            try:
                with self._blaming(plan):
                    self._check(trial, plan)
            except _Dropped:
                return False
        return True

    def helpers_are_right(self) -> bool:
        """Those that do the pointwise work beside PyTorch's convolution."""
        with self._trial() as trial:
            return self._helpers(trial) is not None

    def _helpers(self, trial: Trial) -> BesideTorch | None:
        if not beside_torch.is_worth_it(self.problem):
            return None
        try:
            if trial.error(helpers := BesideTorch(self.call, self.problem), rounds_sum=True) <= 1:
                return helpers
            trouble = _WRONG
        except Exception as error:  # Triton fails in many types, and PyTorch's own operators can do the work
            if faults.is_sticky(str(error)) or faults.is_the_machines(error):
                raise
            trouble = faults.reason(error)
        warnings.warn(f"convgen left the pointwise work of {self.words} to PyTorch ({trouble}).", stacklevel=2)
        return None

    def _earlier(self, plan: Plan) -> Candidate:
        known = self._known
        usable = () if known is None else (*known.faulty, *(known.ranking if self._same_shape else ()))
        return next((one for one in usable if one.names(plan)), Candidate(plan.schedule, dict(plan.config)))

    @contextmanager
    def _trial(self) -> Iterator[Trial]:
        try:
            with (
                self.device.guard(),
                torch.no_grad(),
                torch.autocast(self.call.place.type, enabled=False),
            ):
                trial = Trial(self.call, self.problem)
                self.device.synchronize()  # so that no earlier kernel's fault is laid to a candidate
                yield trial
        except faults.DeviceLost:
            raise
        except Exception as error:
            if isinstance(error, RuntimeError) or faults.is_the_machines(error):  # cuDNN's ways to run out of memory
                raise Abandoned(faults.reason(error)) from None
            raise

    def _try(self, index: int, trial: Trial, binary: Future[str | None]) -> str | None:
        """Notes the candidate's time or fault. Returns the machine's trouble, if that kept it from either."""
        plan, result = self._plans[index], self._results[index]
        try:
            with self._blaming(plan):
                if failure := binary.result():
                    raise _Dropped(failure)
                run = partial(self._check(trial, plan), trial.tensors)
                self._results[index] = replace(result, seconds=float(self.device.seconds(run, with_host=False)))
        except _Dropped as why:
            self._results[index] = replace(result, dropped=str(why)[-300:])
        except Abandoned as why:
            return str(why)
        return None

    def _check(self, trial: Trial, plan: Plan) -> Launcher:
        launcher = Launcher(plan, self.call.package)
        if (error := trial.error(launcher)) <= 1:
            return launcher
        raise _Wrong(f"{_WRONG}: {error:.3g} times the tolerance")

    @contextmanager
    def _blaming(self, plan: Plan) -> Iterator[None]:
        """Sorts what goes wrong while `plan` runs: its own fault, the machine's, or the end of the GPU's context."""
        try:
            yield
        except _Wrong:
            warnings.warn(f"convgen dropped a kernel with {_WRONG} for {self.words}. Please report it.", stacklevel=2)
            raise
        except _Dropped:
            raise
        except Exception as error:  # Triton fails in many types, and one config must not end the call
            reason = faults.reason(error)
            if faults.is_sticky(str(error)) or not self.device.responds():
                raise self._lost(plan, error) from error
            raise (Abandoned if faults.is_the_machines(error) else _Dropped)(reason) from None

    def _lost(self, plan: Plan, error: Exception) -> faults.DeviceLost:
        """Every later launch would fail too, so this plan alone goes on record."""
        cause = faults.first_line(error)
        if faults.is_the_machines(error):
            return faults.DeviceLost(f"the GPU failed while convgen tuned {self.words} ({cause}). Restart the program.")
        others = [one for one in self._results if not one.names(plan)]
        self._results = [*others, Candidate(plan.schedule, dict(plan.config), dropped=FAULTED + cause)]
        cache.write(self._entry())
        return faults.DeviceLost(
            f"a candidate kernel faulted on the GPU while convgen tuned {self.words} ({cause}). The GPU cannot be "
            f"used again in this process. Restart the program: the kernel ({plan.schedule}, {dict(plan.config)}) is on "
            "record in the cache, and will not run again. Please report this, with the output of `convgen doctor`."
        )

    def _entry(self) -> Entry:
        target = self.device.target
        entry = Entry(self._key, self.words, self.device.model, tuple(self._results), None, None)
        gpu = [target.name, target.multiprocessors, target.shared_bytes]
        entry = replace(entry, shape=list(self.problem.x.shape), gpu=gpu, versions=cache.versions())
        raced = (plan for plan in self._plans if any(one.names(plan) and not one.is_open for one in self._results))
        entry = self._signed(entry, raced)
        if not entry.ranking:
            return entry
        winner = self._winner(entry)
        entry = replace(entry, seconds=entry.ranking[0].seconds, variant=digest(winner.variant))
        known = self._known
        if known and known.ranking and known.ranking[0].names(winner) and known.rivals:  # its verdicts stand
            return replace(entry, seconds=known.seconds, torch_seconds=known.torch_seconds, rivals=known.rivals)
        return entry

    def _signed(self, entry: Entry, plans: Iterable[Plan]) -> Entry:
        """With what a later version needs to tell whether it still holds."""
        kernels = entry.kernels | {launch.kernel.name: launch.kernel.code for plan in plans for launch in plan.launches}
        return replace(entry, bucket=cache.Keys(self.problem, self.device.target.name).described, kernels=kernels)

    def _winner(self, entry: Entry) -> Plan:
        return next(plan for plan in self._plans if entry.ranking[0].names(plan))

    def _against_torch(self, trial: Trial, entry: Entry, winner: Plan, rival: str) -> Entry:
        """Here what the host spends on allocating, launching and autograd counts too."""
        launcher = Launcher(winner, self.call.package)
        layouts = [(name, one, one.shape, one.stride()) for name, one in trial.results.items()]

        def launch(run: Callable[[Tensors], None]) -> None:
            with self.device.guard():
                run(trial.tensors | {name: one.new_empty_strided(*layout) for name, one, *layout in layouts})

        def as_a_call() -> None:
            _Node.apply(partial(launch, launcher))

        helpers = self._helpers(trial)
        on_torch = (
            partial(_Node.apply, partial(launch, helpers)) if helpers else partial(trial.on_torch, trial.operands)
        )
        on_torch()
        theirs = float(self.device.seconds(on_torch, with_host=True))
        try:
            with self._blaming(winner):
                as_a_call()
                ours = float(self.device.seconds(as_a_call, with_host=True))
        except _Dropped as why:  # it has run before, so this tells of the moment
            raise Abandoned(why) from None
        return replace(entry, seconds=ours, torch_seconds=theirs, rivals=entry.rivals | {rival: [ours, theirs]})


class _Node(torch.autograd.Function):
    """The cost of a Python node in autograd's graph, which PyTorch's own operator does without."""

    @staticmethod
    def forward(_: Any, launch: Callable[[], None]) -> None:
        launch()


def words(call: Call, problem: Problem) -> str:
    pass_name, layout = call.geometry.swap(problem.pass_name), "last" if problem.source.channels_last else "first"
    sizes = f"{call.geometry.input_shape} {problem.dtype}, channels {layout}"
    weight = f", weight {call.geometry.weight}" if call.geometry.weight else f", window {problem.window.sizes}"
    return f"{call.spec.op} {pass_name} of {sizes}{weight}"
