"""A convolution's derivatives, of any order: the gradient of each pass is made of the other two."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.specs.epilogue import Activation
from convgen.codegen.specs.geometry import OPERANDS_OF, PASS_FOR, RESULT_OF
from convgen.runtime.base import torch_internals
from convgen.runtime.base.untraced import untraced
from convgen.runtime.call import Pass, Results
from convgen.runtime.passes import dispatch, routing

# What PyTorch's own autograd would run: one kernel, with no second evaluation of the activation.
_OPERATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    "hardswish": torch.ops.aten.hardswish_backward,
    "silu": torch.ops.aten.silu_backward,
    "relu": partial(torch.ops.aten.threshold_backward, threshold=0),
}


class Convolution(torch.autograd.Function):
    """Its second output is the value before the activation: as an output, second derivatives can flow through it."""

    @staticmethod
    def forward(ctx: Any, one: Pass, run: routing.Runner, *inputs: Tensor | None) -> Results:
        result, total = run(one, routing.named(one, inputs))
        first, second, _, _, prefix = inputs
        first_needs, second_needs, _, _, prefix_needs = ctx.needs_input_grad[2:]
        # Each operand is needed only for the other's gradient.
        first, prefix = (first, prefix) if second_needs else (None, None)
        saved = total if one.with_extra else result if one.epilogue.activation else None
        ctx.save_for_backward(first, prefix, second if first_needs or prefix_needs else None, saved)
        ctx.one, ctx.has_prefix = one, inputs[-1] is not None
        ctx.set_materialize_grads(False)
        return result, total

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None, total_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        (job, pass_name, epilogue, _), (first, prefix, second, saved) = ctx.one, ctx.saved_tensors
        first_needs, second_needs, bias_needs, residual_needs, prefix_needs = ctx.needs_input_grad[2:]
        # The fused kernels have no derivative, so a backward pass that is itself recorded uses PyTorch's arithmetic.
        fused = dispatch.uses_helpers(job) and not torch.is_grad_enabled() and total_grad is None
        fused &= grad is not None and routing.can_launch(one for one in (grad, first, saved) if one is not None)
        together = fused and bias_needs and second_needs and job.call.spec.sums_bias_with_weight
        bias_needs &= not together
        if fused and grad is not None and grad.numel() and (saved is not None or bias_needs):
            grad, bias_grad = dispatch.run_epilogue_grad(job, grad, saved, bias_needs)
        else:
            if grad is not None and epilogue.activation:
                grad = _through_activation(epilogue.activation, saved, grad)
            if total_grad is not None:
                grad = total_grad if grad is None else grad + total_grad
            bias_grad = grad.sum([0, *range(2, grad.ndim)]) if grad is not None and bias_needs else None
        if grad is None:
            return (None,) * 7

        (first_name, second_name), known = OPERANDS_OF[pass_name], {RESULT_OF[pass_name]: grad}
        first_grad = second_grad = prefix_grad = None
        if first_needs or prefix_needs:
            first_grad = routing.run(Pass(job, PASS_FOR[first_name]), known | {second_name: second})[0]
            if ctx.has_prefix:
                cells = job.call.geometry.prefix
                prefix_grad, first_grad = first_grad[:, :, :cells], first_grad[:, :, cells:]
        if second_needs:
            operands = known | {first_name: first} | ({} if prefix is None else {"prefix": prefix})
            second_grad, summed = routing.run(Pass(job, PASS_FOR[second_name], with_extra=together), operands)
            bias_grad = summed if together else bias_grad
        return None, None, first_grad, second_grad, bias_grad, grad if residual_needs else None, prefix_grad


def _through_activation(activation: Activation, saved: Tensor, grad: Tensor) -> Tensor:
    """`saved` is the activation's input if the derivative needs it, and else its result."""
    if activation.name == "silu" and (torch.is_grad_enabled() or torch_internals.is_transforming()):
        sigmoid = saved.sigmoid()  # its operator has no derivative
        return grad * sigmoid * (1 + saved * (1 - sigmoid))
    if activation.name == "gelu" and grad.is_cpu:
        grad = grad.contiguous()  # oneDNN refuses one whose elements overlap
    if activation.name in _OPERATORS:
        return _OPERATORS[activation.name](grad, saved)
    number = activation.parameter or 0.0
    match activation.name:
        case "relu6":
            return grad.masked_fill((saved <= 0) | (saved >= 6), 0)
        case "leaky_relu":
            return torch.where(saved > 0, grad, grad * number)
        case "elu":
            slope = number * saved.clamp(max=0).exp() if activation.needs_input else saved + number
            return torch.where(saved > 0, grad, grad * slope)
        case "sigmoid":
            return grad * saved * (1 - saved)
        case _:
            return grad * (1 - saved * saved)
