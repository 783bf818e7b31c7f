"""A pool's derivatives, of any order."""

from typing import Any

import torch
from torch import Tensor

from convgen.runtime.base.untraced import untraced
from convgen.runtime.call import Pass, Results
from convgen.runtime.passes import routing


class Pooling(torch.autograd.Function):
    """Given the choices, both passes are linear, and each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, one: Pass, run: routing.Runner, operand: Tensor, choices: Tensor | None) -> Results:
        result, made = run(one, routing.named(one, (operand, choices)))
        ctx.one = one
        ctx.save_for_backward(choices if made is None else made)
        if made is not None:
            ctx.mark_non_differentiable(made)
        ctx.set_materialize_grads(False)
        return result, made

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        (choices,), job = ctx.saved_tensors, ctx.one.job
        other = Pass(job, "grad_input" if ctx.one.name == "forward" else "forward")
        return None, None, None if grad is None else linear_pass(other, grad, choices), None


def linear_pass(one: Pass, operand: Tensor, choices: Tensor | None) -> Tensor:
    """A pass with the cells that were chosen before."""
    call: Any = one.job.call
    if call.saves_extra(one):  # only derivatives past the first need this, and no kernel does it
        chosen: Tensor = call.chosen_values(operand, choices)
        return chosen
    return routing.run(Pass(one.job, one.name), routing.named(one, (operand, choices)))[0]
