"""Launches the kernels around the passes: those of sites, of tables and of batch norms."""

import warnings
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.codegen.planning.plan import Plan
from convgen.runtime.base import scopes, settings, torch_internals
from convgen.runtime.base.memo import Memo
from convgen.runtime.base.tensors import have_memory, is_aligned
from convgen.runtime.gpu import device

Results = TypeVar("Results", bound=tuple[Any, ...])

_seen: Memo[tuple[Hashable, torch.device], bool] = Memo(4096)
_faulty: set[torch.device] = set()


def kernels_serve(*tensors: Tensor) -> bool:
    """Whether generated kernels do the work on these tensors, under the current backend."""
    backend, place = scopes.backend_of_call(), tensors[0].device
    if backend == "torch" or (backend == "auto" and (place in _faulty or not device.kernels_can_race(place))):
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


def vouched(what: Hashable, place: torch.device, ours: Results, theirs: Callable[[], Results]) -> Results:
    """A kernel's results. Like a race, `auto` compares the first of each kind with those of PyTorch's operators.

    A None among `theirs` stands for something that only the kernel gives.
    """
    if (what, place) in _seen or not _checks(place):
        return ours
    expected: Results = theirs()
    if all(map(_agree, ours, expected)):
        _seen.keep((what, place), True)
        return ours
    _faulty.add(place)
    _warn(f"found wrong sparse sites or neighbours on {place}, so PyTorch's operators will find them")
    return expected


def passes(what: Hashable, place: torch.device, words: str, trial: Callable[[], bool]) -> bool:
    """Whether such kernels may run. `auto` makes their `trial` once, where they change too much to take back."""
    if (verdict := _seen.get((what, place))) is not None:
        return verdict or scopes.current_backend() != "auto"
    if not _checks(place):
        return True
    if not (is_right := trial()):
        _warn(f"gave wrong values for {words} on {place}, so PyTorch's operators will compute it")
    return _seen.keep((what, place), is_right)


def _checks(place: torch.device) -> bool:
    if scopes.current_backend() != "auto":
        return False
    gpu = device.device_for(place)
    return settings.tuning(gpu.tunes_by_default) and not gpu.capturing()


def _warn(fault: str) -> None:
    warnings.warn(f"a generated kernel {fault}. Please report this with the output of `convgen doctor`.", stacklevel=3)


def _agree(own: Any, expected: Any) -> bool:
    return expected is None or (torch.equal(own, expected) if isinstance(own, Tensor) else own == expected)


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
