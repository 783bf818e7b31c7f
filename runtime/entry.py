"""Where a call enters the runtime, from a public function or a built package."""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from convgen.codegen.errors import SpecError, blame
from convgen.runtime import device, dispatch, distributed, operator_format, passes, settings, torch_internals, tracing
from convgen.runtime.call import Call, Facts, Job, facts
from convgen.runtime.operators import make_call
from convgen.runtime.tensors import Tensors, autocast, have_memory, is_known

__all__ = ["forget", "make_call", "run"]

Resolver = Callable[[Any, dict[str, Facts]], Call]

_ORDINARY = frozenset((Tensor, torch.nn.Parameter))


def run(subject: str, resolve: Resolver, options: Hashable, given: Tensors) -> Any:
    """The op's result, or with `return_indices` a pair.

    `resolve(options, facts)` checks the call. It runs once for each set of options, shapes, strides and dtypes.
    """
    x = given["x"]
    if has_torch_function_unary(x) and not settings.own_operators.is_raised():
        with settings.own_operators.raised():
            return run(subject, resolve, options, given)
    ordinary = _ORDINARY.issuperset(map(type, given.values()))
    try:
        described = [facts(name, tensor) for name, tensor in given.items()]
        backend, kind = settings.current_backend(), "cpu" if x.is_cpu else x.device.type
    except SpecError as error:
        raise SpecError(f"{subject}: {error}") from None
    if not ordinary and distributed.is_split_by_batch(subject, given, backend):
        return distributed.run(given, partial(run, subject, resolve, options))
    if "weight" in given and kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind):
        given = {name: autocast(tensor, torch.get_autocast_dtype(kind)) for name, tensor in given.items()}
        described = [facts(name, tensor) for name, tensor in given.items()]
    # A symbolic size belongs to one graph. While one is built, `torch.func` can hide it in an ordinary tensor.
    may_be_symbolic = not ordinary or torch_internals.has_dispatch_mode()
    if may_be_symbolic and not all(is_known(shape) and is_known(strides) for shape, strides, _, _ in described):
        call = resolve(options, dict(zip(given, described, strict=True)))
    else:
        call = _resolved(resolve, options, *given, *described)

    job = None if kind == "meta" else _job(call, backend, given)
    if call.channel_axis == 1:
        results = call.run(given, job)
    else:
        moved = {name: one if name in ("weight", "bias") else one.movedim(-1, 1) for name, one in given.items()}
        results = tuple(result.movedim(1, -1) for result in call.run(moved, job))
    if job is None and tracing.active:
        dispatch.record_on_torch(call, given, results[0])
    return results if len(results) > 1 else results[0]


def _job(call: Call, backend: str, given: Tensors) -> Job | None:
    """None where there is nothing to choose, so that PyTorch runs and differentiates its own operators."""
    if backend == "triton" and not passes.are_traced(given.values()):
        with blame(call.spec.subject):
            device.device_for(call.place)
    hooked = torch_internals.saved_tensor_hook() is not None
    if hooked:
        settings.repeat_backend_in_recomputation()
    if backend == "auto" and not device.kernels_can_race(call.place):
        backend = "torch"
    # Only convgen's operator can tell a trace that compiled code has run it.
    if backend == "torch" and not (tracing.active and settings.for_dynamo.is_raised()):
        return None
    job = Job(call, backend, call.dtype == torch.float32 and not call.spec.pool and dispatch.tf32_allowed())
    if backend != "auto":
        return job
    if torch_internals.is_transforming() or not (have_memory(given.values()) or passes.are_traced(given.values())):
        return None
    # A recomputation must save what the first run saved, and a trace wants to know why PyTorch ran.
    steady = not (hooked or tracing.active)
    return None if steady and dispatch.torch_keeps_all(job, given) else job


@lru_cache(maxsize=4096)
def _resolved(resolve: Resolver, options: Hashable, *names_and_facts: Any) -> Call:
    count = len(names_and_facts) // 2
    return resolve(options, dict(zip(names_and_facts[:count], names_and_facts[count:], strict=True)))


def forget() -> None:
    """Drops every check and choice that was remembered."""
    _resolved.cache_clear()
    operator_format.forget()
