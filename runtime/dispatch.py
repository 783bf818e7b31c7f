"""Runs one pass: finds what was chosen for these tensors, choosing first if nothing was, and launches it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from convgen.codegen.epilogue import Epilogue
from convgen.codegen.errors import SpecError, blame
from convgen.codegen.problem import Problem
from convgen.codegen.schedules import helpers
from convgen.codegen.view import View
from convgen.runtime import device, settings, tracing
from convgen.runtime.call import Call, Job
from convgen.runtime.tensors import Tensors, is_aligned, view_of
from convgen.runtime.tuning import tuner


def tf32_allowed() -> bool:
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


def run_pass(job: Job, pass_name: str, tensors: Tensors, epilogue: Epilogue, with_extra: bool) -> list[Tensor]:
    """The pass's result and, if asked, `Problem.extra`."""
    call, choice, like = job.call, tuner.Choice(None, "heuristic"), next(iter(tensors.values()))
    if call.geometry.x[0] == 0:
        results = [tensor.zero_() for tensor in call.results(pass_name, like, with_extra).values()]
    else:
        if job.backend == "triton":
            require_plain(call.spec.subject, tensors)
        if job.backend == "triton" or are_plain(tensors):
            tensors = {name: tensor.resolve_neg() for name, tensor in tensors.items()}
            choice = _choice(job, pass_name, tensors, epilogue, with_extra)
        if choice.launcher is None:
            with torch.autocast(call.place.type, enabled=False):  # a backward pass may run inside someone's autocast
                # Detached, because a view that a Function returns could not be changed in place later.
                results = [tensor.detach() for tensor in call.on_torch(pass_name, tensors, epilogue, with_extra)]
        else:
            written = call.results(pass_name, like, with_extra)
            with device.device_for(call.place).guard():
                choice.launcher(tensors | written)
            results = list(written.values())
    if tracing.active:
        tracing.record(_record(job, pass_name, choice))
    return results


def are_plain(tensors: Tensors) -> bool:
    """Whether kernels can read them, unlike those of `torch.func`, export, tracing or forward mode."""
    try:
        for tensor in tensors.values():
            if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or unpack_dual(tensor)[1] is not None:
                return False
            tensor.data_ptr()
    except RuntimeError:
        return False
    return not torch.jit.is_tracing()  # type: ignore[attr-defined]


def require_plain(subject: str, tensors: Tensors) -> None:
    if not are_plain(tensors):
        raise SpecError(
            f"{subject}: generated kernels cannot run under torch.func, torch.export or torch.jit.trace, or on "
            'dual tensors and those that wrap others. Use the "auto" or the "torch" backend there.'
        )


def uses_helpers(job: Job) -> bool:
    """Helpers do not race, so under `auto` they run only beside a generated kernel that has won a pass."""
    return job.backend == "triton" or (job.call.won_a_pass and not settings.deterministic())


def record_on_torch(call: Call, given: Tensors, result: Tensor) -> None:
    """Traces a call that PyTorch differentiates by itself."""

    def record(*pass_names: str) -> None:
        for name in pass_names:
            tracing.record(
                tracing.Record(call.spec.op, name, "torch", "torch", {}, "heuristic", None, call.traced_spec)
            )

    record("forward")
    if result.requires_grad:
        passes = [
            own
            for name, own in (("x", "grad_input"), ("weight", "grad_weight"))
            if name in given and given[name].requires_grad
        ]
        result.register_hook(lambda _: record(*passes))


def run_epilogue_grad(job: Job, grad: Tensor, saved: Tensor | None, bias: bool) -> tuple[Tensor, Tensor | None]:
    """The gradient before the activation, which `saved` comes from, and the bias's if asked."""
    call, place = job.call, device.device_for(job.call.place)
    tensors = {"grad": grad.resolve_neg()} if saved is None else {"grad": grad.resolve_neg(), "saved": saved}
    key = ("epilogue", bias, *[(tensor.stride(), is_aligned(tensor)) for tensor in tensors.values()])
    if key not in call.choices:
        from convgen.runtime.launcher import Launcher

        views = {name: view_of(name, tensor) for name, tensor in tensors.items()}
        total = View.dense("grad_bias", grad.shape[1:2], views["grad"].dtype) if bias else None
        plan = helpers.epilogue_grad(views["grad"], views.get("saved"), call.spec.activation, total, place.target)
        call.choices[key] = Launcher(plan, call.package)
    if saved is not None:
        tensors["grad_sum"] = saved.new_empty_strided(saved.shape, saved.stride())
    if bias:
        tensors["grad_bias"] = grad.new_empty(grad.shape[1])
    with place.guard():
        call.choices[key](tensors)
    return tensors.get("grad_sum", grad), tensors.get("grad_bias")


def _choice(job: Job, pass_name: str, tensors: Tensors, epilogue: Epilogue, with_extra: bool) -> tuner.Choice:
    call = job.call
    layouts = [(name, tensor.stride(), tensor.dtype, is_aligned(tensor)) for name, tensor in tensors.items()]
    key = (job.backend, job.tf32, pass_name, epilogue, with_extra, settings.tuning_state(), *layouts)
    choice: tuner.Choice | None = call.choices.get(key)
    if choice is None:
        with blame(call.spec.subject):
            choice = tuner.choose(call, _problem(job, pass_name, tensors, epilogue, with_extra), job.backend == "auto")
        call.won_a_pass |= choice.launcher is not None
        if not choice.provisional:
            call.choices[key] = replace(choice, source="cache") if choice.source == "tuned" else choice
    return choice


def _problem(job: Job, pass_name: str, tensors: Tensors, epilogue: Epilogue, with_extra: bool) -> Problem:
    views: dict[str, Any] = {name: view_of(name, tensor) for name, tensor in tensors.items()}
    dense = job.call.dense_problem(pass_name, next(iter(views.values())).dtype, job.tf32)
    return replace(dense, **views, epilogue=epilogue, with_extra=with_extra)


def _record(job: Job, pass_name: str, choice: tuner.Choice) -> tracing.Record:
    call, launcher = job.call, choice.launcher
    op, own_name, spec = call.spec.op, call.geometry.swap(pass_name), call.traced_spec
    if launcher is not None:
        plan = launcher.plan
        return tracing.Record(
            op, own_name, "triton", plan.schedule, dict(plan.config), choice.source, launcher.origin, spec
        )
    if call.geometry.x[0] == 0:
        return tracing.Record(
            op, own_name, "triton" if job.backend == "triton" else "torch", "empty", {}, "heuristic", None, spec
        )
    return tracing.Record(op, own_name, "torch", "torch", {}, choice.source, None, spec, choice.reason)
