"""Launches the kernels around the passes: those of sites, of tables and of batch norms."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.codegen.planning.plan import Plan
from convgen.runtime.base import scopes, torch_internals
from convgen.runtime.base.tensors import have_memory, is_aligned
from convgen.runtime.gpu import device


def kernels_serve(*tensors: Tensor) -> bool:
    """Whether generated kernels do the work on these tensors, under the current backend."""
    backend, place = scopes.backend_of_call(), tensors[0].device
    if backend == "torch" or (backend == "auto" and not device.kernels_can_race(place)):
        return False
    if torch_internals.is_transforming() or torch_internals.is_recording_a_graph() or not have_memory(tensors):
        return False
    try:
        device.device_for(place)
    except SpecError:  # it is for an op to refuse that. A data loader may well make sites on the CPU
        return False
    return True


def launch(planning: Callable[..., Plan], arguments: tuple[Hashable, ...], **given: Any) -> None:
    """Runs `planning(*arguments)`. The first of those `given` is a tensor, and all tensors are `prepared`."""
    place = next(iter(given.values())).device
    gpu, launcher = device.device_for(place), _launcher(planning, arguments, place)
    if gpu.is_current():
        launcher(given)
    else:
        with gpu.guard():
            launcher(given)


def prepared(tensor: Tensor) -> Tensor:
    """As a binary that serves many calls expects it: dense, and aligned."""
    dense = tensor.resolve_neg().contiguous()
    return dense if is_aligned(dense) else dense.clone()


def fit_32_bits(*numbers: int) -> bool:
    """A binary's numbers keep the width that they had at its first launch."""
    return min(numbers) >= -(2**31) and max(numbers) < 2**31


@lru_cache(maxsize=1024)
def _launcher(planning: Callable[..., Plan], arguments: tuple[Hashable, ...], _: torch.device) -> Callable[..., None]:
    from convgen.runtime.gpu.launcher import Launcher  # it imports Triton

    return Launcher(planning(*arguments))
