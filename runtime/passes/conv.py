"""Runs a convolution, with derivatives of any order: the gradient of each pass is made of the other two."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual

from convgen.codegen.specs.epilogue import SAVED, SUM
from convgen.codegen.specs.geometry import FACTORS_OF, PASS_FOR, RESULT_OF
from convgen.runtime.base.tensors import Tensors
from convgen.runtime.base.untraced import untraced
from convgen.runtime.calls.call import Call, Pass, Results
from convgen.runtime.calls.conv import joined
from convgen.runtime.passes import dispatch, epilogue_grad, routing
from convgen.runtime.torch_backend import pointwise


def run(call: Call, given: Tensors, one: Pass | None) -> tuple[Tensor, ...]:
    """With no pass, straight on PyTorch's operators and autograd."""
    tensors = call.arranged(given) if call.rearranges else given
    if one is None:
        return call.on_torch(call.own_name, tensors, call.spec.epilogue, False)
    if "prefix" in tensors and not call.geometry.prefix:  # one of no cells, as before a stream's first chunk
        tensors = {name: tensor for name, tensor in tensors.items() if name != "prefix"}
    return routing.run(Convolution, one, tensors)[:1]


class Convolution(torch.autograd.Function):
    """Its second output is what the epilogue's derivative needs: as an output, second derivatives flow through it."""

    @staticmethod
    def forward(ctx: Any, one: Pass, run: routing.Runner, names: tuple[str, ...], *inputs: Tensor) -> Results:
        tensors = dict(zip(names, inputs, strict=True))
        result, extra = run(one, tensors)
        ctx.one, ctx.names = one, names
        needs = zip(names, inputs, ctx.needs_input_grad[3:], strict=True)
        ctx.needs = {name: tensor.dtype for name, tensor, does in needs if does}
        first, second = FACTORS_OF[one.name]
        # Each factor is needed only for the other's gradient.
        kept = [first, "prefix"] * (second in ctx.needs) + [second] * (first in ctx.needs or "prefix" in ctx.needs)
        # A caller that asks for the extra may send it a gradient, which only the whole derivative takes.
        ctx.epilogue = one.epilogue if one.with_extra else one.epilogue.training(ctx.needs)
        known = tensors | {SAVED: extra if ctx.epilogue.has_extra else result}
        ctx.kept = [name for name in (*kept, *ctx.epilogue.derivative.reads) if name in known]
        ctx.save_for_backward(*map(known.get, ctx.kept))
        ctx.set_materialize_grads(False)
        return result, extra

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None, extra_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None and extra_grad is None:
            return (None,) * (3 + len(ctx.names))
        one, needs, kept = ctx.one, ctx.needs, dict(zip(ctx.kept, ctx.saved_tensors, strict=True))
        first, second = FACTORS_OF[one.name]
        # The fused kernels have no derivative, so a backward pass that is itself recorded uses PyTorch's arithmetic.
        fused = dispatch.uses_helpers(one) and not torch.is_grad_enabled() and extra_grad is None
        fused = fused and grad is not None and routing.can_launch([grad, *kept.values()])
        together = fused and "bias" in needs and second in needs and one.call.spec.sums_bias_with_weight
        wanted = {each.name: needs[each.name] for each in one.epilogue.operands if each.name in needs}
        if together:
            del wanted["bias"]
        read = {name: kept[name] for name in ctx.epilogue.derivative.reads}
        if fused and grad is not None and grad.numel():
            grads = epilogue_grad.by_kernel(one.call, ctx.epilogue, grad, read, wanted)
        else:
            grads = epilogue_grad.on_torch(ctx.epilogue, grad, extra_grad, read, wanted)

        known = {RESULT_OF[one.name]: grads.pop(SUM)}
        if first in needs or "prefix" in needs:
            grads[first] = routing.run(Convolution, one.other(PASS_FOR[first]), known | {second: kept[second]})[0]
            if "prefix" in ctx.names:
                cells = one.call.geometry.prefix
                grads["prefix"], grads[first] = grads[first][:, :, :cells], grads[first][:, :, cells:]
        if second in needs:
            factors = known | {name: kept[name] for name in (first, "prefix") if name in kept}
            grads[second], summed = routing.run(Convolution, one.other(PASS_FOR[second], together), factors)
            if together and summed is not None:
                grads["bias"] = summed
        return None, None, None, *map(grads.get, ctx.names)


def with_tangents(one: Pass, tensors: Tensors) -> Results:
    """The pass on dual tensors, for forward-mode derivatives."""
    epilogue, factors, derivative = one.epilogue, FACTORS_OF[one.name], one.epilogue.derivative
    duals = {name: unpack_dual(tensor) for name, tensor in joined(tensors).items()}
    primals = {name: dual.primal for name, dual in duals.items()}
    result, extra = routing.run(Convolution, replace(one, with_extra=epilogue.has_extra), primals)
    known = primals | {SAVED: result if extra is None else extra}
    read = {name: known[name] for name in derivative.reads}

    tangents = []
    for name, (_, tangent) in duals.items():
        if tangent is not None and name in factors:
            linear = {factor: primals[factor] for factor in factors} | {name: tangent}
            tangents.append((SUM, routing.run(Convolution, one.other(one.name), linear)[0]))
        elif tangent is not None:
            tangents.append((name, pointwise.along_channels(tangent, result.ndim).expand_as(result)))

    def dual(value: Tensor, slopes: Any) -> Tensor:
        # A pointwise function's slope carries a tangent forward just as it carries a gradient back.
        flowing = ((name, tangent) for name, tangent in tangents if name in slopes)
        shares = (pointwise.back(epilogue, {name: slopes[name]}, tangent, read)[name] for name, tangent in flowing)
        return make_dual(value, sum(shares, start=torch.zeros_like(value)).to(value.dtype)) if tangents else value

    has_extra = one.with_extra and extra is not None
    return dual(result, derivative.gradients), dual(known[SAVED], derivative.of_saved) if has_extra else None
