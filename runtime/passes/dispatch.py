"""Runs one pass: finds what was chosen for these tensors, choosing first if nothing was, and launches it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import blame
from convgen.codegen.planning.problem import ConvProblem, Problem
from convgen.codegen.planning.view import VECTOR_BYTES
from convgen.codegen.specs.geometry import RESULT_OF
from convgen.runtime import tracing
from convgen.runtime.base import locks, scopes, settings, torch_internals
from convgen.runtime.base.tensors import Tensors, is_known, view_of, without_autocast
from convgen.runtime.calls.call import Call, Pass, Results
from convgen.runtime.tuning import tuner

_TORCH = tuner.Choice(None, "heuristic")


def tf32_allowed() -> bool:
    return torch_internals.convolution_precision() == "tf32"


class Ready:
    """A pass whose kernels are chosen. This is all that is left of a repeated call: it allocates and launches."""

    def __init__(self, one: Pass, launcher: Callable[[Tensors], None], dtype: torch.dtype, given: Tensors) -> None:
        """Among the `given` tensors may be the memory for some results."""
        call = one.call
        self.launcher, self._device = launcher, call.kernel_device
        self._tables = call.tables(one.name, getattr(launcher, "plan", None))
        self._layouts, self._result = call.layouts(one.name, dtype, one.with_extra, one.epilogue), RESULT_OF[one.name]
        self._totals = [layout[0] for layout in self._layouts[1 + one.with_extra :]]
        self._layouts = [layout for layout in self._layouts if layout[0] not in given]

    def __call__(self, tensors: Tensors) -> Results:
        buffers = dict(tensors)
        return self.result(tensors, buffers), buffers.get("extra"), *map(buffers.__getitem__, self._totals)

    def result(self, tensors: Tensors, buffers: Tensors | None = None) -> Tensor:
        """`buffers` is a copy of `tensors`, and gets the other results."""
        like, buffers = next(iter(tensors.values())), buffers or dict(tensors)
        if self._tables:
            buffers |= self._tables
        for name, shape, strides, dtype in self._layouts:
            buffers[name] = like.new_empty_strided(shape, strides, dtype=dtype)
        if self._device.is_current():
            self.launcher(buffers)
        else:
            with self._device.guard():
                self.launcher(buffers)
        return buffers[self._result]


def run_pass(one: Pass, tensors: Tensors) -> Results:
    """On tensors with memory, and unseen by autograd."""
    choice = _TORCH
    if one.backend != "torch" and one.call.geometry.x[0]:
        tensors = one.call.readable(tensors)
        choice = _choice(one, tensors)
    if torch_internals.is_profiling():
        record = _record(one, choice)
        name = f"convgen::{operator_name(record.op, record.pass_name)} ({record.schedule})"
        with torch.profiler.record_function(name):
            results = _launch(one, choice, tensors)
    else:
        results = _launch(one, choice, tensors)
    if tracing.active:
        tracing.record(_record(one, choice))
    return results


def _launch(one: Pass, choice: tuner.Choice, tensors: Tensors) -> Results:
    like = next(iter(tensors.values()))
    if launcher := choice.launcher or choice.beside_torch:
        ready = Ready(one, launcher, like.dtype, tensors)
        one.ready = ready if choice.stands is None else None
        return ready(tensors)
    if one.call.geometry.x[0]:
        # Detached, because a view that a Function returns could not be changed in place later.
        result, extra, *totals = run_on_torch(one, tensors)
        return result.detach(), None if extra is None else extra.detach(), *(total.detach() for total in totals)
    return _as_results(one, map(Tensor.zero_, one.call.results(one.name, like, one.with_extra, one.epilogue).values()))


def _as_results(one: Pass, tensors: Iterable[Tensor]) -> Results:
    result, *others = tensors
    return result, others.pop(0) if one.with_extra and others else None, *others


def run_on_torch(one: Pass, tensors: Tensors) -> Results:
    call = one.call
    # A backward pass may run inside someone's autocast.
    with without_autocast(call.place), scopes.own_operators.raised():
        return _as_results(one, call.on_torch(one.name, tensors, one.epilogue, one.with_extra, one.prologue))


def operator_name(op: str, own_name: str) -> str:
    return op if own_name == "forward" else f"{op}_{own_name}"


def torch_keeps_all(one: Pass, given: Tensors) -> bool:
    """Whether PyTorch has won each pass that this call needs."""
    call = one.call
    if call.won_a_pass or not call.lost_passes:
        return False
    backward = [call.geometry.swap(name) for name in _backward_passes(call, given)] if torch.is_grad_enabled() else []
    with_extra, state = one.with_extra or (bool(backward) and one.needs_extra(given)), _state(one)
    return call.lost_passes.issuperset([(one.name, with_extra, state), *((name, False, state) for name in backward)])


def _backward_passes(call: Call, given: Tensors) -> list[str]:
    needing = {name for name, tensor in given.items() if tensor.requires_grad}
    if call.spec.sequential:  # one pass gives every gradient
        return ["grad_input"] * bool(needing)
    return [name for name, own in (("grad_input", {"x", "prefix"}), ("grad_weight", {"weight"})) if own & needing]


def uses_helpers(one: Pass) -> bool:
    """Helpers do not race, so under `auto` they run only beside a generated kernel that has won a pass."""
    return one.backend == "triton" or (
        one.backend == "auto" and one.call.won_a_pass and not torch_internals.is_deterministic()
    )


def record_on_torch(call: Call, given: Tensors, result: Tensor, reason: str | None = None) -> None:
    """Traces a call that PyTorch differentiates by itself."""

    def record(*pass_names: str) -> None:
        for name in pass_names:
            tracing.record(tracing.Record.on_torch(call.spec.op, name, call.traced_spec, reason))

    if not is_known(call.geometry.x + call.geometry.y):
        return
    record("forward")
    if result.requires_grad:
        passes = _backward_passes(call, given)
        result.register_hook(lambda _: record(*passes))


def _state(one: Pass) -> tuple[object, ...]:
    """Changes whenever a choice made under the earlier settings no longer stands."""
    return one.tf32, *settings.tuning_state(), torch_internals.kernel_settings()


def _choice(one: Pass, tensors: Tensors) -> tuner.Choice:
    call, backend, state = one.call, one.backend, _state(one)
    key: tuple[object, ...] = (backend, one.name, one.with_extra, one.epilogue.only_adds, one.epilogue.planes, state)
    key += (one.prologue is None,)
    for name, tensor in tensors.items():  # their names tell the rest of the epilogue
        key += (name, tensor.stride(), tensor.dtype, tensor.data_ptr() % VECTOR_BYTES == 0)
    choice: tuner.Choice | None = call.memo.get(key)
    if choice is None or (choice.stands is not None and not choice.stands()):
        views = {name: view_of(name, tensor) for name, tensor in tensors.items()}
        with blame(call.spec.subject), scopes.own_operators.raised(), locks.delaying_forks():
            choice = tuner.choose(call, problem(one, views), backend == "auto")
        launches = bool(choice.launcher or choice.beside_torch)
        call.won_a_pass |= launches and backend == "auto"
        call.memo[key] = replace(choice, source="cache") if choice.source == "tuned" else choice
        if not launches and choice.stands is None:
            call.lost_passes.add((one.name, one.with_extra, state))
    return choice


def problem(one: Pass, views: dict[str, Any]) -> Problem:
    dense = one.call.dense_problem(one.name, next(iter(views.values())).dtype, one.tf32)
    if isinstance(dense, ConvProblem):
        return replace(
            dense.fusing(one.epilogue, one.prologue, one.call.spec.input_name, views), with_extra=one.with_extra
        )
    return dense.replacing(**views, with_extra=one.with_extra)


def _record(one: Pass, choice: tuner.Choice) -> tracing.Record:
    call, launcher = one.call, choice.launcher
    op, own_name, spec = call.spec.op, call.geometry.swap(one.name), call.traced_spec
    if launcher is not None:
        plan = launcher.plan
        return tracing.Record(
            op, own_name, "triton", plan.schedule, dict(plan.config), choice.source, launcher.origin, spec
        )
    if call.geometry.x[0] == 0:
        return tracing.Record(
            op, own_name, "triton" if one.backend == "triton" else "torch", "empty", {}, "heuristic", None, spec
        )
    return tracing.Record.on_torch(op, own_name, spec, choice.reason, choice.source)
