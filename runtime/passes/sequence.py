"""Runs a short causal depthwise layer. Its backward pass keeps only the inputs, and gives all gradients at once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from convgen.codegen.errors import SpecError
from convgen.runtime.base import scopes, torch_internals
from convgen.runtime.base.tensors import Tensors
from convgen.runtime.base.untraced import untraced
from convgen.runtime.calls.call import Pass, Results
from convgen.runtime.calls.sequence import SequenceCall
from convgen.runtime.passes import dispatch, operator_format, routing

# Each operator's tensors, in the order of its schema.
OPERATORS = {
    "sequence": ("x", "weight", "bias", "prefix", "sequence_ids"),
    "sequence_grad": ("y", "weight", "bias", "prefix", "sequence_ids", "input", "extra_grad"),
    "sequence_step": ("x", "weight", "bias", "state", "state_slots", "state_positions"),
}


def can_run(call: SequenceCall, given: Tensors) -> bool:
    """Its operators serve `torch.compile` alone. An export, a transform or a mode gets a plain convolution's."""
    if not call.has_kernels:
        return False
    if routing.can_launch(given.values()):
        return True
    is_compiling = scopes.for_dynamo.is_raised() and not torch.compiler.is_exporting()
    return is_compiling and routing.are_traced(given.values()) and not torch_internals.is_transforming()


def check_no_gradient(call: SequenceCall, given: Tensors) -> None:
    if "state" in given and routing.needs_grad(given):
        raise SpecError(
            f"{call.spec.subject}: a state is changed in place, so the call has no gradient. Run it under "
            "torch.no_grad(), or train with prefix and return_prefix."
        )


def run(call: SequenceCall, given: Tensors, one: Pass | None) -> tuple[Tensor, ...]:
    """The result, and any next prefix. That goes into the tensor "extra", if the call has one."""
    check_no_gradient(call, given)
    tensors = given if call.spec.prefix else {name: tensor for name, tensor in given.items() if name != "prefix"}
    if one is None:
        results: Any = call.on_torch("forward", tensors, call.spec.epilogue, call.spec.return_prefix)
    elif routing.needs_grad(tensors):
        tensors = {name: tensor for name, tensor in tensors.items() if name != "extra"}
        results = _Recomputing.apply(one, tuple(tensors), *tensors.values())
    else:
        results = _run_pass(one, tensors)
    if not call.spec.return_prefix:
        return (results[0],)
    return results[0], filled(given.get("extra"), results[1] if call.kept else given["x"][:, :, :0].clone())


def directly(call: SequenceCall, given: Tensors, one: Pass | None) -> Callable[[Tensors], Tensor] | None:
    """What `run` comes to on such tensors, if that is one plan with one result."""
    if one is None or not isinstance(one.ready, dispatch.Ready) or call.spec.return_prefix or routing.needs_grad(given):
        return None
    return partial(_step, one.ready.result) if "state" in given else one.ready.result


def _step(launch: Callable[[Tensors], Tensor], tensors: Tensors) -> Tensor:
    increment_version(tensors["state"])
    return launch(tensors)


def filled(target: Tensor | None, value: Tensor) -> Tensor:
    """A kernel writes into the caller's memory itself, and any other way into new memory."""
    if target is None:
        return value
    if value is not target:
        return target.copy_(value)
    increment_version(target)
    return target


def _run_pass(one: Pass, tensors: Tensors) -> Results:
    if one.ready or routing.can_launch(tensors.values()):
        if "state" in tensors:
            increment_version(tensors["state"])
        return one.ready(tensors) if one.ready else dispatch.run_pass(one, tensors)
    name = "sequence_step" if "state" in tensors else "sequence" if one.name == "forward" else "sequence_grad"
    operator = getattr(torch.ops.convgen, name)
    result, extra, *sums = operator(*map(tensors.get, OPERATORS[name]), operator_format.text(one), one.with_extra)
    results: Results = (result, extra if one.with_extra else None, *tuple[Tensor, ...](sums))
    return results


def gradients(one: Pass, given: Tensors, of_prefix: bool) -> Tensors:
    """Of the inputs of the forward pass `one`, with x as "input". Those of its results are "y" and "extra_grad".

    The gradient of x goes into the tensor "x", if there is one.
    """
    call, tensors = one.call, {"y": given["y"]} | given  # results take their type from the first
    back = Pass(call, one.backend, False, "grad_input", one.epilogue, of_prefix and call.spec.prefix > 0)
    is_compiled = routing.are_traced(tensors.values()) and not torch_internals.is_transforming()
    can_run_pass = routing.can_launch(tensors.values()) or (is_compiled and one.backend != "torch")
    # The kernel has no derivative, so a backward pass that is itself recorded uses PyTorch's arithmetic.
    runner = _run_pass if can_run_pass and not torch.is_grad_enabled() else dispatch.run_on_torch
    grad, extra, *totals = runner(back, tensors)
    (sums,) = totals
    count = given["weight"].numel()
    found = {"x": filled(given.get("x"), grad), "weight": sums[:count].view(given["weight"].shape)}
    return found | ({"bias": sums[count:]} if call.spec.bias else {}) | ({} if extra is None else {"prefix": extra})


class _Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, one: Pass, names: tuple[str, ...], *inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        ctx.one, ctx.names = one, names
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return _run_pass(one, dict(zip(names, inputs, strict=True)))[:2]

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None, extra_grad: Tensor | None) -> Any:
        given = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        given["input"] = x = given.pop("x")
        given["y"] = x.new_zeros(()).expand_as(x) if grad is None else grad
        given |= {} if extra_grad is None else {"extra_grad": extra_grad}
        needs = dict(zip(ctx.names, ctx.needs_input_grad[2:], strict=True))
        return None, None, *map(gradients(ctx.one, given, needs.get("prefix", False)).get, ctx.names)
