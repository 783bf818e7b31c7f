"""Runs a pass so that autograd can differentiate it: by a launch if nothing watches, and else as PyTorch's operator."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from operator import attrgetter

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.codegen.planning.view import View
from convgen.runtime import tracing
from convgen.runtime.base import scopes, torch_internals
from convgen.runtime.base.tensors import DTYPE_NAMES, Tensors, have_memory
from convgen.runtime.calls.call import Pass, Results
from convgen.runtime.passes import dispatch, flop_counting, operator_format
from convgen.runtime.tuning import tuner

Runner = Callable[[Pass, Tensors], Results]

_REQUIRES_GRAD = attrgetter("requires_grad")


def run(function: type[torch.autograd.Function], one: Pass, tensors: Tensors) -> Results:
    """`function` records it. The extra is there if the pass asks for it, and perhaps if it does not."""
    if one.ready or can_launch(tensors.values()) or (one.call.spec.sparse and _are_unwrapped(tensors)):
        runner = _again if one.ready else dispatch.run_pass
        if torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, tensors.values())):
            one.with_extra |= one.needs_extra(tensors)
            results: Results = function.apply(one, runner, tuple(tensors), *tensors.values())
            return results
        return one.ready(tensors) if one.ready else runner(one, tensors)
    if one.call.spec.sparse:  # it has no operators: their shapes would depend on values
        if one.backend != "triton":
            return dispatch.run_on_torch(one, tensors)
        raise SpecError(
            f"{one.call.spec.subject}: sparse kernels cannot run under torch.func, forward mode or a tracer. "
            'Use the "auto" or the "torch" backend there.'
        )
    if torch.jit.is_tracing() and one.backend == "triton":  # type: ignore[attr-defined]
        raise SpecError(
            f"{one.call.spec.subject}: torch.jit.trace cannot record generated kernels. "
            'Use torch.export, or the "auto" backend.'
        )
    if one.backend == "auto" and _is_left_to_torch(one, tensors):
        return dispatch.run_on_torch(one, tensors)
    return as_operator(one, tensors)


def _again(one: Pass, tensors: Tensors) -> Results:
    assert one.ready is not None
    return one.ready(tensors)


def can_launch(tensors: Iterable[Tensor]) -> bool:
    """Whether nothing needs to see an operator."""
    return not (torch_internals.is_transforming() or torch_internals.has_dispatch_mode()) and have_memory(tensors)


def _are_unwrapped(tensors: Tensors) -> bool:
    is_watched = torch_internals.is_transforming() or torch_internals.is_recording_a_graph()
    return not is_watched and have_memory(tensors.values())


def are_traced(tensors: Iterable[Tensor]) -> bool:
    """Whether they stand for plain tensors in a graph that is being built."""
    return all(isinstance(tensor, torch_internals.TRACED_TYPES) for tensor in tensors)


def needs_grad(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, tensors.values()))


def as_operator(one: Pass, tensors: Tensors) -> Results:
    call = one.call
    overloads = getattr(torch.ops.convgen, dispatch.operator_name(call.spec.op, call.geometry.swap(one.name)))
    arguments = operator_format.write(one, tensors)
    operator = overloads.fused if len(arguments) > operator_format.USUAL else overloads.default
    if torch_internals.has_dispatch_mode():
        flop_counting.teach()
    with scopes.for_a_tracer.raised() if torch_internals.is_recording_a_graph() else nullcontext():
        result, extra, *others = operator(*arguments)
    totals: list[Tensor] = others[: 2 if one.epilogue.moments else bool(one.epilogue.sums)]
    return result, extra if one.with_extra else None, *totals


def _is_left_to_torch(one: Pass, tensors: Tensors) -> bool:
    """A compiler does better with PyTorch's own operator than with convgen's around it."""
    if not are_traced(tensors.values()):
        return not have_memory(tensors.values())
    if not one.call.can_race:
        return True
    if torch.compiler.is_exporting():  # such a program stays free of convgen unless it is known to gain
        return not kernel_wins(one, tensors)
    return not (needs_grad(tensors) or tracing.active) and kernel_wins(one, tensors) is False


def kernel_wins(one: Pass, tensors: Tensors) -> bool | None:
    """What `auto` would choose at the sizes for which these tensors were traced, or None if that is open."""
    geometry = one.call.geometry
    described = [geometry.input_shape, geometry.result_shape]
    described += [numbers for tensor in tensors.values() for numbers in (tensor.shape, tensor.stride())]
    sizes = [tuple(map(torch_internals.example_size, numbers)) for numbers in described]
    known = [tuple(size for size in numbers if size is not None) for numbers in sizes]
    if known != sizes or not known[0][0]:
        return None
    like = next(iter(tensors.values()))
    call = operator_format.read(operator_format.text(one), known[0], known[1], like.dtype, like.device).call
    views = {
        name: View.of(name, shape, strides, DTYPE_NAMES[tensor.dtype])
        for (name, tensor), shape, strides in zip(tensors.items(), known[2::2], known[3::2], strict=True)
    }
    return tuner.foresee(call, dispatch.problem(replace(one, call=call), views))
