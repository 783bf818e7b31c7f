"""Runs one pass: finds what was chosen for these tensors, choosing first if nothing was, and launches it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from convgen.codegen import planner
from convgen.codegen.errors import blame
from convgen.codegen.planning.problem import Problem
from convgen.codegen.planning.view import VECTOR_BYTES, View
from convgen.codegen.specs.geometry import RESULT_OF
from convgen.runtime import tracing
from convgen.runtime.base import locks, scopes, settings, torch_internals
from convgen.runtime.base.tensors import Tensors, is_aligned, is_known, view_of, without_autocast
from convgen.runtime.call import Call, Job, Pass, Results
from convgen.runtime.tuning import tuner

_TORCH = tuner.Choice(None, "heuristic")


def tf32_allowed() -> bool:
    return torch_internals.convolution_precision() == "tf32"


def run_pass(one: Pass, tensors: Tensors) -> Results:
    """On tensors with memory, and unseen by autograd."""
    choice = _TORCH
    if one.job.backend != "torch" and one.job.call.geometry.x[0]:
        tensors = one.job.call.readable(tensors)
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
    call = one.job.call
    if choice.launcher is None and call.geometry.x[0]:
        # Detached, because a view that a Function returns could not be changed in place later.
        result, extra = run_on_torch(one, tensors)
        return result.detach(), None if extra is None else extra.detach()
    written = call.results(one.name, next(iter(tensors.values())), one.with_extra)
    if choice.launcher is None:
        for tensor in written.values():
            tensor.zero_()
    elif call.kernel_device.is_current():
        choice.launcher(tensors | written | call.tables(one.name))
    else:
        with call.kernel_device.guard():
            choice.launcher(tensors | written | call.tables(one.name))
    return written[RESULT_OF[one.name]], written.get("extra")


def run_on_torch(one: Pass, tensors: Tensors) -> Results:
    call = one.job.call
    # A backward pass may run inside someone's autocast.
    with without_autocast(call.place), scopes.own_operators.raised():
        result, *extra = call.on_torch(one.name, tensors, one.epilogue, one.with_extra)
    return result, extra[0] if extra else None


def operator_name(op: str, own_name: str) -> str:
    return op if own_name == "forward" else f"{op}_{own_name}"


def torch_keeps_all(job: Job, given: Tensors) -> bool:
    """Whether PyTorch has won each pass that this call needs."""
    call = job.call
    if call.won_a_pass or not call.lost_passes:
        return False
    backward = [call.geometry.swap(name) for name in _backward_passes(given)] if torch.is_grad_enabled() else []
    forward = Pass(job, call.geometry.swap("forward"), call.spec.epilogue)
    with_extra = call.spec.return_indices or (bool(backward) and call.saves_extra(forward))
    state = _state(job)
    return call.lost_passes.issuperset(
        [(forward.name, with_extra, state), *((name, False, state) for name in backward)]
    )


def _backward_passes(given: Tensors) -> list[str]:
    needing = {name for name, tensor in given.items() if tensor.requires_grad}
    return [name for name, own in (("grad_input", {"x", "prefix"}), ("grad_weight", {"weight"})) if own & needing]


def uses_helpers(job: Job) -> bool:
    """Helpers do not race, so under `auto` they run only beside a generated kernel that has won a pass."""
    return job.backend == "triton" or (
        job.backend == "auto" and job.call.won_a_pass and not torch_internals.is_deterministic()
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
        passes = _backward_passes(given)
        result.register_hook(lambda _: record(*passes))


def run_epilogue_grad(job: Job, grad: Tensor, saved: Tensor | None, bias: bool) -> tuple[Tensor, Tensor | None]:
    """The gradient before the activation, which `saved` comes from, and the bias's if asked."""
    call = job.call
    tensors = call.readable({"grad": grad} if saved is None else {"grad": grad, "saved": saved})
    key = ("epilogue", bias, *[(tensor.stride(), is_aligned(tensor)) for tensor in tensors.values()])
    if key not in call.memo:
        from convgen.runtime.gpu.launcher import Launcher

        views = {name: view_of(name, tensor) for name, tensor in tensors.items()}
        total = View.dense("grad_bias", grad.shape[1:2], views["grad"].dtype) if bias else None
        activation = None if saved is None else call.spec.activation  # forward mode runs a pass without its own
        plan = planner.epilogue_grad(views["grad"], views.get("saved"), activation, total, call.kernel_device.target)
        call.memo[key] = Launcher(plan, call.package)
    if saved is not None:
        tensors["grad_sum"] = saved.new_empty_strided(saved.shape, saved.stride())
    if bias:
        tensors["grad_bias"] = grad.new_empty(grad.shape[1])
    with call.kernel_device.guard():
        call.memo[key](tensors)
    return tensors.get("grad_sum", grad), tensors.get("grad_bias")


def _state(job: Job) -> tuple[object, ...]:
    """Changes whenever a choice made under the earlier settings no longer stands."""
    return job.tf32, settings.tuning_state(), torch_internals.kernel_settings()


def _choice(one: Pass, tensors: Tensors) -> tuner.Choice:
    (call, backend, _), state = one.job, _state(one.job)
    key: tuple[object, ...] = (backend, one.name, one.with_extra, one.epilogue.activation is None, state)
    for name, tensor in tensors.items():  # their names tell the rest of the epilogue
        key += (name, tensor.stride(), tensor.dtype, tensor.data_ptr() % VECTOR_BYTES == 0)
    choice: tuner.Choice | None = call.memo.get(key)
    if choice is None or (choice.stands is not None and not choice.stands()):
        views = {name: view_of(name, tensor) for name, tensor in tensors.items()}
        with blame(call.spec.subject), scopes.own_operators.raised(), locks.delaying_forks():
            choice = tuner.choose(call, problem(one, views), backend == "auto")
        call.won_a_pass |= choice.launcher is not None and backend == "auto"
        call.memo[key] = replace(choice, source="cache") if choice.source == "tuned" else choice
        if choice.launcher is None and choice.stands is None:
            call.lost_passes.add((one.name, one.with_extra, state))
    return choice


def problem(one: Pass, views: dict[str, Any]) -> Problem:
    dense = one.job.call.dense_problem(one.name, next(iter(views.values())).dtype, one.job.tf32)
    return replace(dense, **views, epilogue=one.epilogue, with_extra=one.with_extra)


def _record(one: Pass, choice: tuner.Choice) -> tracing.Record:
    job, call, launcher = one.job, one.job.call, choice.launcher
    op, own_name, spec = call.spec.op, call.geometry.swap(one.name), call.traced_spec
    if launcher is not None:
        plan = launcher.plan
        return tracing.Record(
            op, own_name, "triton", plan.schedule, dict(plan.config), choice.source, launcher.origin, spec
        )
    if call.geometry.x[0] == 0:
        return tracing.Record(
            op, own_name, "triton" if job.backend == "triton" else "torch", "empty", {}, "heuristic", None, spec
        )
    return tracing.Record.on_torch(op, own_name, spec, choice.reason, choice.source)
