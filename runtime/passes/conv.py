"""Runs a convolution, with derivatives of any order: the gradient of each pass is made of the other two."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.specs.epilogue import OUTCOME, SAVED, SUM, Epilogue
from convgen.codegen.specs.geometry import FACTORS_OF, PASS_FOR, RESULT_OF
from convgen.runtime.base import torch_internals
from convgen.runtime.base.tensors import Tensors, may_need_grad
from convgen.runtime.base.untraced import untraced
from convgen.runtime.calls.call import Call, Pass, Results
from convgen.runtime.calls.conv import ConvCall
from convgen.runtime.passes import dispatch, epilogue_grad, inference, routing

Types = dict[str, torch.dtype]  # of the tensors that need gradients


def run(call: Call, given: Tensors, one: Pass | None) -> tuple[Tensor, ...]:
    """The result, and any moments. With no pass, straight on PyTorch's operators and autograd."""
    if call.quantised and any(map(may_need_grad, given.values())):
        return inference.run(partial(_run, call, one=one), given)
    return _run(call, given, one)


def directly(call: ConvCall, given: Tensors, one: Pass | None) -> Callable[[Tensors], Tensor] | None:
    """What `run` comes to on such tensors, if that is one operator or one plan, with nothing before or after it."""
    if one is None:
        return call.by_operator if call.is_one_operator else None
    has_more = call.spec.out_dtype or call.spec.moments or one.with_extra or "prefix" in given
    if has_more or call.rearranges or routing.needs_grad(given) or not isinstance(one.ready, dispatch.Ready):
        return None
    return one.ready.result


def _run(call: Call, given: Tensors, one: Pass | None) -> tuple[Tensor, ...]:
    tensors, spec = call.arranged(given) if call.rearranges else given, call.spec
    if spec.out_dtype and spec.epilogue.narrows:  # kernels write its bytes, and it has no gradient
        tensors = {name: tensor.detach() for name, tensor in tensors.items()}
    if one is None:
        results = call.on_torch(call.own_name, tensors, spec.epilogue, False, spec.prologue)
    else:
        if "prefix" in tensors and not call.geometry.prefix:  # one of no cells, as before a stream's first chunk
            tensors = {name: tensor for name, tensor in tensors.items() if name != "prefix"}
        found = routing.run(Convolution, one, tensors)
        results = found[:1] + found[2:]
    if spec.out_dtype and results[0].dtype != (dtype := getattr(torch, spec.out_dtype)):  # FP8, written as bytes
        return (results[0].view(dtype),)
    return results


class Convolution(torch.autograd.Function):
    """Its second output is what the epilogue's derivative needs: as an output, second derivatives flow through it."""

    @staticmethod
    def forward(ctx: Any, one: Pass, run: routing.Runner, names: tuple[str, ...], *inputs: Tensor) -> Results:
        tensors = dict(zip(names, inputs, strict=True))
        results = run(one, tensors)
        ctx.one, ctx.names = one, names
        needs = zip(names, inputs, ctx.needs_input_grad[3:], strict=True)
        ctx.needs = {name: tensor.dtype for name, tensor, does in needs if does}
        ctx.dtype = tensors[FACTORS_OF[one.name][0]].dtype
        # A caller that asks for the extra may send it a gradient, which only the whole derivative takes.
        ctx.epilogue = one.epilogue if one.with_extra else one.epilogue.training(ctx.needs)
        known = tensors | {SAVED: results[ctx.epilogue.has_extra], OUTCOME: results[0]}
        known |= zip(("mean",), results[2:], strict=False)
        wanted = dict.fromkeys((*_for_factors(one, ctx.needs), *ctx.epilogue.derivative.reads))
        ctx.kept = [name for name in wanted if name in known]
        ctx.save_for_backward(*map(known.get, ctx.kept))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None, extra_grad: Tensor | None, *of_moments: Tensor | None) -> Any:
        if all(arriving is None for arriving in (grad, extra_grad, *of_moments)):
            return (None,) * (3 + len(ctx.names))
        one, needs, kept = ctx.one, ctx.needs, dict(zip(ctx.kept, ctx.saved_tensors, strict=True))
        epilogue = ctx.epilogue.without_moments
        if any(arriving is not None for arriving in of_moments):
            epilogue = ctx.epilogue
            kept |= _for_moments(epilogue, kept, of_moments)
            grad = kept[SAVED].new_zeros(()).expand_as(kept[SAVED]) if grad is None else grad
        # The fused kernels have no derivative, so a backward pass that is itself recorded uses PyTorch's arithmetic.
        fused = dispatch.uses_helpers(one) and not torch.is_grad_enabled() and extra_grad is None
        fused = fused and grad is not None and bool(grad.numel()) and routing.can_launch([grad, *kept.values()])
        together = fused and "bias" in needs and "weight" in needs and one.call.spec.sums_bias_with_weight
        wanted = {SUM: ctx.dtype} | _among(needs, one.epilogue)
        if together:
            del wanted["bias"]
        read = {name: kept[name] for name in epilogue.derivative.reads}
        grads = epilogue_grad.run(one.call, epilogue, (grad, extra_grad), read, wanted, fused)

        known = {RESULT_OF[one.name]: grads.pop(SUM)}
        for factor, other in _pairs(one):
            if not needs.keys().isdisjoint(_parts(one, factor)):
                factors = known | {name: kept[name] for name in _parts(one, other) if name in kept}
                grads |= _to_factor(ctx, factor, factors, kept, fused, together and factor == "weight")
        return None, None, None, *map(grads.get, ctx.names)


def _pairs(one: Pass) -> tuple[tuple[str, str], tuple[str, str]]:
    first, second = FACTORS_OF[one.name]
    return (first, second), (second, first)


def _parts(one: Pass, factor: str) -> list[str]:
    """The tensors that make up a factor."""
    if factor != one.call.spec.input_name:
        return [factor]
    return [factor, "prefix", *(each.name for each in (one.prologue.operands if one.prologue else ()))]


def _among(needs: Types, expression: Epilogue) -> Types:
    return {each.name: needs[each.name] for each in expression.operands if each.name in needs}


def _for_factors(one: Pass, needs: Types) -> list[str]:
    """What their gradients read. Each factor is needed only for the other's."""
    key = (_for_factors, one.name, one.prologue is None, *needs)
    kept: list[str] | None = one.call.memo.get(key)
    if kept is not None:
        return kept
    kept = []
    for factor, other in _pairs(one):
        if not needs.keys().isdisjoint(_parts(one, factor)):
            kept += _parts(one, other)
            if one.prologue and factor == one.call.spec.input_name:
                kept += [factor if name == SAVED else name for name in one.prologue.derivative.reads]
    one.call.memo[key] = kept
    return kept


def _for_moments(epilogue: Epilogue, kept: Tensors, arriving: tuple[Tensor | None, ...]) -> Tensors:
    """The derivative's operands: the mean, and each cell's share of the two gradients."""
    mean, whole = kept["mean"], tuple(kept[SAVED].shape)
    count = math.prod(whole[2:]) * (1 if epilogue.tallies_samples else whole[0])
    shares = (torch.zeros_like(mean) if one is None else one / count for one in arriving)
    named = zip(("mean", "mean_grad", "variance_grad"), (mean, *shares), strict=True)
    return {name: tensor.reshape(epilogue.operand(name).shape(whole)) for name, tensor in named}


def _to_factor(ctx: Any, factor: str, factors: Tensors, kept: Tensors, fused: bool, with_bias: bool) -> Tensors:
    """The gradients of its parts. `factors` are those of the pass that gives it."""
    one, prologue = ctx.one, ctx.one.prologue
    cells = one.call.geometry.prefix if "prefix" in ctx.names else 0  # second derivatives have it as a part of x
    if factor != one.call.spec.input_name:
        grad, summed = routing.run(Convolution, one.other(PASS_FOR[factor], with_bias, prologue), factors)[:2]
        return {factor: grad} | ({"bias": summed} if with_bias and summed is not None else {})
    plain = one.other(PASS_FOR[factor])
    if prologue:
        wanted = _among(ctx.needs, prologue)
        read = {name: kept[factor if name == SAVED else name] for name in prologue.derivative.reads}
        # In a graph that is being built, it is an operator. A compiler would make more passes of the same work.
        is_traced = routing.are_traced(factors.values()) and not (
            torch.is_grad_enabled() or torch_internals.is_transforming()
        )
        if (fused or is_traced) and not cells and all(prologue.operand(name).is_summed for name in wanted):
            return _through_prologue(replace(plain, epilogue=prologue.backwards[bool(wanted)]), factors, read)
    grad = routing.run(Convolution, plain, factors)[0]
    grads = {"prefix": grad[:, :, :cells], factor: grad[:, :, cells:]} if cells else {factor: grad}
    if prologue:
        grads |= epilogue_grad.run(one.call, prologue, (grads[factor], None), read, {SUM: grad.dtype} | wanted, fused)
        grads[factor] = grads.pop(SUM)
    return grads


def _through_prologue(one: Pass, factors: Tensors, read: Tensors) -> Tensors:
    """The input's gradient with the prologue's derivative as its epilogue, which also sums for the operands."""
    epilogue = one.epilogue
    grad, _, *totals = routing.run(
        Convolution, one, factors | {each.name: read[each.name] for each in epilogue.operands}
    )
    grads = {}
    for operand, total in zip(epilogue.sums, totals[0].unbind(-2) if totals else (), strict=True):
        is_split = operand.per_channel and epilogue.tallies_samples
        grads[operand.name] = (total.sum(0) if is_split else total).reshape(operand.shape(tuple(grad.shape)))
    return grads | {RESULT_OF[one.name]: grad}
