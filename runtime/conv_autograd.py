"""A convolution's derivatives, of any order: the gradient of each pass is made of the other two."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.epilogue import Activation, Epilogue
from convgen.codegen.geometry import OPERANDS_OF, PASS_FOR, RESULT_OF
from convgen.runtime import dispatch, torch_convs
from convgen.runtime.call import Job
from convgen.runtime.tensors import Tensors

_PLAIN = Epilogue()
# What PyTorch's own autograd would run: one kernel, with no second evaluation of the activation.
_OPERATORS: dict[str, Any] = {
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    "silu": torch.ops.aten.silu_backward,
    "relu": partial(torch.ops.aten.threshold_backward, threshold=0),
}


def apply(job: Job, pass_name: str, tensors: Tensors, epilogue: Epilogue = _PLAIN) -> Tensor:
    first, second = OPERANDS_OF[pass_name]
    keep = (
        epilogue.activation is not None
        and epilogue.activation.needs_input
        and torch.is_grad_enabled()
        and any(tensor.requires_grad for tensor in tensors.values())
    )
    inputs = (tensors[first], tensors[second], tensors.get("bias"), tensors.get("residual"))
    result: Tensor = _Pass.apply((job, pass_name, epilogue, keep), *inputs)[0]
    return result


class _Pass(torch.autograd.Function):
    """Its second output is the value before the activation: as an output, second derivatives can flow through it."""

    @staticmethod
    def forward(ctx: Any, how: tuple[Job, str, Epilogue, bool], *inputs: Tensor | None) -> tuple[Tensor, Tensor | None]:
        job, pass_name, epilogue, keep = ctx.how = how
        names = (*OPERANDS_OF[pass_name], "bias", "residual")
        tensors = {name: tensor for name, tensor in zip(names, inputs, strict=True) if tensor is not None}
        result, *extra = dispatch.run_pass(job, pass_name, tensors, epilogue, keep)
        total = extra[0] if keep else None
        # Each operand is needed only for the other's gradient.
        _, first_needs, second_needs, _, _ = ctx.needs_input_grad
        saved = total if keep else result if epilogue.activation else None
        ctx.save_for_backward(inputs[0] if second_needs else None, inputs[1] if first_needs else None, saved)
        ctx.set_materialize_grads(False)
        return result, total

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, total_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        job, pass_name, epilogue, _ = ctx.how
        first, second, saved = ctx.saved_tensors
        _, first_needs, second_needs, bias_needs, residual_needs = ctx.needs_input_grad
        # The fused kernels have no derivative, so a backward pass that is itself recorded uses PyTorch's arithmetic.
        fused = dispatch.uses_helpers(job) and not torch.is_grad_enabled() and total_grad is None
        fused &= grad is not None and dispatch.are_plain({"grad": grad})
        together = fused and bias_needs and second_needs and epilogue.sums_bias_with_weight(job.call.spec.transposed)
        bias_needs &= not together
        if fused and grad is not None and grad.numel() and (saved is not None or bias_needs):
            grad, bias_grad = dispatch.run_epilogue_grad(job, grad, saved, bias_needs)
        else:
            if grad is not None and saved is not None:
                grad = _through_activation(epilogue.activation, saved, grad)
            if total_grad is not None:
                grad = total_grad if grad is None else grad + total_grad
            bias_grad = grad.sum([0, *range(2, grad.ndim)]) if grad is not None and bias_needs else None
        if grad is None:
            return (None,) * 5

        (first_name, second_name), known = OPERANDS_OF[pass_name], {RESULT_OF[pass_name]: grad}
        first_grad = apply(job, PASS_FOR[first_name], {**known, second_name: second}) if first_needs else None
        second_grad = None
        if together:
            second_grad, bias_grad = dispatch.run_pass(job, "grad_weight", {"x": first, **known}, _PLAIN, True)
        elif second_needs:
            second_grad = apply(job, PASS_FOR[second_name], {**known, first_name: first})
        return None, first_grad, second_grad, bias_grad, grad if residual_needs else None


def _through_activation(activation: Activation, saved: Tensor, grad: Tensor) -> Tensor:
    """`saved` is the activation's input if the derivative needs it, and else its result."""
    if activation.name in _OPERATORS and not torch.is_grad_enabled():
        result: Tensor = _OPERATORS[activation.name](grad, saved)
        return result
    if activation.needs_input:
        recorded = torch.is_grad_enabled()
        with torch.enable_grad():
            z = saved if recorded else saved.detach().requires_grad_()
            return torch.autograd.grad(torch_convs.activate(activation, z), z, grad, create_graph=recorded)[0]
    number = activation.parameter or 0.0
    match activation.name:
        case "relu":
            return grad.masked_fill(saved <= 0, 0)
        case "relu6":
            return grad.masked_fill((saved <= 0) | (saved >= 6), 0)
        case "leaky_relu":
            return torch.where(saved > 0, grad, grad * number)
        case "elu":
            return torch.where(saved > 0, grad, grad * (saved + number))
        case "sigmoid":
            return grad * saved * (1 - saved)
        case _:
            return grad * (1 - saved * saved)
