"""The passes without autograd, which mamba_ssm calls by position inside its own."""

import torch
from torch import Tensor

from convgen.compat.causal_conv1d import checks, sequences
from convgen.runtime.base.tensors import in_layout


@torch.no_grad()
def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    result = sequences.forward(x, weight, bias, seq_idx, initial_states, silu_activation)
    if final_states_out is not None:
        sequences.final_states(x, seq_idx, initial_states, weight.shape[1] - 1, final_states_out)
    return result


def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of x, weight, bias and initial_states. The first is written into `dx` if that is given."""
    checks.layer(x, weight, bias)
    states = (*x.shape[:2], weight.shape[1] - 1)
    for name, given, shape in (("dout", dout, x.shape), ("dx", dx, x.shape), ("dfinal_states", dfinal_states, states)):
        checks.tensor(name, given, tuple(shape), (x.dtype,), x)
    if return_dinitial_states and initial_states is None:
        initial_states = x.new_zeros(states)
    named = {"x": x, "weight": weight, "bias": bias, "initial": initial_states}
    with torch.inference_mode(False), torch.enable_grad():
        own = {name: one.clone() if one.is_inference() else one for name, one in named.items() if one is not None}
        own = {name: one.detach().requires_grad_() for name, one in own.items()}
        x, initial = own["x"], own.get("initial")
        results, arriving = (
            [sequences.forward(x, own["weight"], own.get("bias"), seq_idx, initial, silu_activation)],
            [dout],
        )
        if dfinal_states is not None:
            results.append(sequences.final_states(x, seq_idx, initial, states[2], None))
            arriving.append(dfinal_states)
    grads = dict(
        zip(own, torch.autograd.grad(results, list(own.values()), arriving, materialize_grads=True), strict=True)
    )
    with torch.no_grad():
        dx = sequences.lying_like(x, grads["x"]) if dx is None else dx.copy_(grads["x"])
    return dx, grads["weight"], grads.get("bias"), in_layout(grads["initial"], True) if return_dinitial_states else None


def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    return sequences.step(x, conv_state, weight, bias, silu_activation, cache_seqlens, conv_state_indices)
