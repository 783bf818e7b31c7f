"""Runs a pool or max_unpool, with derivatives of any order."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual

from convgen.codegen.specs.epilogue import PLAIN
from convgen.codegen.specs.geometry import FACTORS_OF
from convgen.runtime.base import torch_internals
from convgen.runtime.base.tensors import Tensors, may_need_grad, without_autocast
from convgen.runtime.base.untraced import untraced
from convgen.runtime.calls.call import Call, Pass, Results
from convgen.runtime.calls.pool import PoolCall
from convgen.runtime.passes import lp_pool, routing
from convgen.runtime.torch_backend.choices import without_repeats


def run(call: Any, given: Tensors, one: Pass | None) -> tuple[Tensor, ...]:
    """With no pass, straight on PyTorch's operators and autograd. With `return_indices`, there are two results."""
    if call.spec.dense_op != "lp_pool" and "indices" not in given:
        return _pooled(call, given, one)
    x, one = given["x"], one and replace(one)  # what the kernel reads is made here, and can differ from call to call
    if "indices" in given:
        return _pooled(call, {"x": x, "choices": _checked(call, x, given["indices"])}, one)
    norm = lp_pool.run(call, one, x, lambda powers: call.as_sums(_pooled(call, {"x": powers}, one)[0]))
    return (call.laid_out(norm),)


def _checked(call: PoolCall, x: Tensor, indices: Tensor) -> Tensor:
    has_values = not indices.is_meta and routing.can_launch([indices])
    if has_values:
        call.check_values({"x": x, "choices": indices})
    if not call.credits_repeats and (may_need_grad(x) or not has_values):
        return without_repeats(indices, math.prod(call.geometry.y[2:]))
    return indices


def _pooled(call: Call, tensors: Tensors, one: Pass | None) -> tuple[Tensor, ...]:
    indices = call.spec.return_indices
    if one is None:
        if not torch_internals.is_any_autocast_enabled():  # even an idle `with` is a share of a small pool's time
            return call.on_torch("forward", tensors, PLAIN, indices)
        # On a CPU, autocast would widen some of PyTorch's pools.
        with without_autocast(call.place):
            return call.on_torch("forward", tensors, PLAIN, indices)
    result, made = routing.run(Pooling, one, tensors)[:2]
    return (result, made) if indices and made is not None else (result,)


class Pooling(torch.autograd.Function):
    """Given the choices, both passes are linear, and each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, one: Pass, run: routing.Runner, names: tuple[str, ...], *inputs: Tensor) -> Results:
        tensors = dict(zip(names, inputs, strict=True))
        result, made = run(one, tensors)[:2]
        ctx.one, ctx.names = one, names
        ctx.save_for_backward(tensors.get("choices", made))
        if made is not None:
            ctx.mark_non_differentiable(made)
        ctx.set_materialize_grads(False)
        return result, made

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        other = ctx.one.other("grad_input" if ctx.one.name == "forward" else "forward")
        found = None if grad is None else _linear(other, grad, ctx.saved_tensors[0])
        return None, None, None, *(None if name == "choices" else found for name in ctx.names)


def with_tangents(one: Pass, tensors: Tensors) -> Results:
    """The pass on dual tensors, for forward-mode derivatives."""
    name = FACTORS_OF[one.name][0]
    primal, tangent = unpack_dual(tensors[name])
    result, made = routing.run(Pooling, replace(one, with_extra=one.saves_extra), tensors | {name: primal})[:2]
    result = make_dual(result, _linear(one.other(one.name), tangent, tensors.get("choices", made)))
    return result, made if one.with_extra else None


def _linear(one: Pass, operand: Tensor, choices: Tensor | None) -> Tensor:
    """A pass with the cells that were chosen before."""
    call: Any = one.call
    if one.saves_extra:  # only derivatives past the first need this, and no kernel does it
        chosen: Tensor = call.chosen_values(operand, choices)
        return chosen
    tensors = {FACTORS_OF[one.name][0]: operand} | ({} if choices is None else {"choices": choices})
    return routing.run(Pooling, one, tensors)[0]
