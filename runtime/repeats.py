"""Calls that have come before, each with all that decided how it ran. All of this is written for speed."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from convgen.codegen.planning.view import VECTOR_BYTES
from convgen.runtime.base import settings, torch_internals
from convgen.runtime.base.memo import Memo
from convgen.runtime.base.tensors import Tensors, have_memory

State = tuple[object, ...]

_MOST_ALIKE = 8  # under one key
_LEAST_SURE_ADDRESS = 2**40  # a view of freed memory has its offset for an address, and none is so large


class Repeat(NamedTuple):
    fits: Callable[..., bool]  # the tensors
    backend: str
    state: State | None  # None where there was nothing to choose
    run: Callable[[Tensors], Any]


# By a call's arguments, its tensors' names and the shape of x.
known: Memo[tuple[Any, ...], tuple[Repeat, ...]] = Memo(4096)


def state(given: Tensors) -> State | None:
    """All that decides which kernels run, besides the backend and what `fits` checks. None if it cannot be known."""
    found = torch_internals.unwatched_settings()
    if found is None:
        return None
    found += (*settings.tuning_state(),)
    for one in given.values():
        address = one.data_ptr()
        if address < _LEAST_SURE_ADDRESS and not (address and one.untyped_storage().nbytes()):  # see `Call.readable`
            return None
        found += (address % VECTOR_BYTES,)
    return found


def keep(key: tuple[Any, ...], given: Tensors, backend: str, chose: bool, run: Callable[[Tensors], Any]) -> None:
    if torch_internals.unwatched_settings() is None or not all(map(_is_plain, given.values())):
        return
    if (now := state(given)) is not None:
        repeat = Repeat(torch_internals.tensors_like(*given.values()), backend, now if chose else None, run)
        known.keep(key, (repeat, *known.get(key, ()))[:_MOST_ALIKE])


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, Parameter) and have_memory([tensor]) and not tensor.is_neg()
