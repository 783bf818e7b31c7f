"""The passes without autograd, which mamba_ssm calls by position inside its own."""

import torch
from torch import Tensor

from convgen.compat.causal_conv1d import checks, sequences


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
    final = final_states_out is not None
    found = sequences.forward(x, weight, bias, seq_idx, initial_states, silu_activation, final, final_states_out)
    result: Tensor = found[0] if final else found
    return result


@torch.no_grad()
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
    arriving = {"y": dout, "extra_grad": dfinal_states, "into": dx}
    grads = sequences.backward(x, weight, bias, seq_idx, initial_states, silu_activation, **arriving)
    of_states = grads.get("prefix", initial_states) if return_dinitial_states else None  # a width of 1 has empty ones
    return grads["x"], grads["weight"], grads.get("bias"), of_states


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
