"""The package's three passes as calls of `convgen.conv`, on (batch, channels, tokens)."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from convgen import calling
from convgen.codegen.errors import SpecError
from convgen.compat.causal_conv1d import checks
from convgen.runtime import entry
from convgen.runtime.base import torch_internals
from convgen.runtime.base.tensors import have_memory, without_autocast
from convgen.runtime.pytorch import graphs, guarded

Optional = Tensor | None


def forward(
    x: Tensor, weight: Tensor, bias: Optional, ids: Optional, initial: Optional, silu: bool, final: bool, out: Optional
) -> Any:
    """With `final`, also the states that continue each row, in `out` if that is given."""
    checks.sequence(x, weight, bias, ids, initial)
    checks.tensor("final_states_out", out, (*x.shape[:2], weight.shape[1] - 1), (x.dtype,), x)
    states: Any
    if not (x.shape[2] or guarded.in_stream):
        states = x.new_zeros(*x.shape[:2], weight.shape[1] - 1) if initial is None else initial
        result, states = x.clone(), states.mT.clone(memory_format=torch.contiguous_format).mT
    else:
        direct = out if _can_write(out, x, initial) else None
        tensors = _given(x=x, weight=weight.unsqueeze(1), bias=bias, prefix=initial, sequence_ids=ids, extra=direct)
        found = _exactly(tensors, _keys(x, silu) | {"return_prefix": final})
        result, states = found if final else (found, None)
    return (result, states if out is None or states is out else out.copy_(states)) if final else result


def backward(
    x: Tensor, weight: Tensor, bias: Optional, ids: Optional, initial: Optional, silu: bool, **arriving: Optional
) -> dict[str, Tensor]:
    """`arriving` has the gradients `y` and `extra_grad`, and in `into` any memory for that of x."""
    checks.sequence(x, weight, bias, ids, initial)
    into, last = arriving.pop("into"), arriving["extra_grad"]
    if not x.shape[2]:  # the states pass through
        grads = {name: torch.zeros_like(one) for name, one in _given(weight=weight, bias=bias, prefix=initial).items()}
        grads |= {} if last is None else {"prefix": last.clone()}
        return grads | {"x": x.clone() if into is None else into}
    direct = into if _can_write(into, x, initial, *arriving.values()) else None
    if weight.shape[1] == 1:  # its states are empty
        initial = arriving["extra_grad"] = None
    tensors = _given(x=x, weight=weight.unsqueeze(1), bias=bias, prefix=initial)
    given = (tensors | _given(sequence_ids=ids), _keys(x, silu), _given(**arriving, x=direct))
    with without_autocast(x.device):
        found = graphs.add_call(f"{__name__}:gradients", *given) if is_dynamo_compiling() else gradients(*given)
    grad = found[0] if into is None or direct is not None else into.copy_(found[0])
    return dict(zip(tensors, (grad, found[1].squeeze(1), *found[2:]), strict=True))


def gradients(tensors: dict[str, Tensor], keys: dict[str, Any], arriving: dict[str, Tensor]) -> tuple[Tensor, ...]:
    """In the order of the `tensors`, as a graph's node cannot give a dictionary."""
    grads = entry.gradients("conv", calling.resolve, ("conv", 1, None, keys), tensors, arriving)
    return tuple(grads[name] for name in tensors if name in grads)


def step(
    x: Tensor, pool: Tensor, weight: Tensor, bias: Optional, silu: bool, seen: Optional, slots: Optional
) -> Tensor:
    """A decoding step is over in microseconds, so the original's checks wait until convgen's own have failed."""
    if torch.is_grad_enabled():
        with torch.no_grad():
            return step(x, pool, weight, bias, silu, seen, slots)
    if x.ndim != 3 or weight.ndim != 2 or not x.shape[2] or is_dynamo_compiling():
        checks.step(x, pool, weight, bias, seen, slots)
        if not x.shape[2]:
            return x.clone()
    tensors = {"x": x, "weight": weight.unsqueeze(1), "state": pool}
    if not (bias is None and seen is None and slots is None):
        tensors |= _given(bias=bias, state_positions=seen, state_slots=slots)
    try:
        result: Tensor = _exactly(tensors, _keys(x, silu))
    except SpecError:
        checks.step(x, pool, weight, bias, seen, slots)
        raise
    return result


def _keys(x: Tensor, silu: bool) -> dict[str, Any]:
    """Callers count on the order of the result's axes in memory."""
    _, channel, token = x.stride()
    return {
        "groups": "depthwise",
        "padding": "causal",
        "activation": "silu" if silu else None,
        "recompute": True,
        "channels_last": bool(channel == 1 and token > 1),
    }


def _exactly(tensors: dict[str, Tensor], keys: dict[str, Any]) -> Any:
    """Autocast changes nothing."""
    if not (is_dynamo_compiling() or torch_internals.is_any_autocast_enabled()):
        return calling.call("conv", tensors, 1, keys)
    with without_autocast(tensors["x"].device):
        return calling.call("conv", tensors, 1, keys)


def _given(**tensors: Optional) -> dict[str, Tensor]:
    return {name: one for name, one in tensors.items() if one is not None}


def _can_write(out: Optional, *read: Optional) -> bool:
    """Whether a kernel can fill it while it reads the others. Else it gets a copy."""
    if out is None or is_dynamo_compiling() or not out.numel() or 0 in out.stride() or out.is_neg():
        return False
    others = [one for one in read if one is not None]
    if not have_memory([out, *others]) or (out.requires_grad and torch.is_grad_enabled()):
        return False
    return all(one.untyped_storage().data_ptr() != out.untyped_storage().data_ptr() for one in others)
