"""Tensor subclasses that may have their own convolution or pool, which a generated kernel would pass over."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from convgen.runtime.base import torch_internals
from convgen.runtime.base.tensors import Tensors, have_memory


def overrides_functions(kind: Any) -> bool:
    """Whether it has a `__torch_function__` of its own. A parameter's is the one that means none."""
    method = getattr(kind, "__torch_function__", None)
    if kind is Tensor or method is None or method is nn.Parameter.__torch_function__:
        return False
    return any("__torch_function__" in base.__dict__ for base in kind.__mro__ if base is not Tensor)


def overrides_operators(kind: Any) -> bool:
    """Whether it has a `__torch_dispatch__` of its own. PyTorch's own subclasses treat all operators alike."""
    if not issubclass(kind, Tensor) or kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    return not str(kind.__torch_dispatch__.__module__).startswith("torch.")


def must_see_call(kinds: Iterable[type]) -> bool:
    """Whether one of them overrides functions, and has not already passed this call on."""
    return any(overrides_functions(kind) for kind in kinds) and torch_internals.subclasses_are_asked()


def passed_on(given: Tensors) -> Tensors:
    """As plain tensors, if their classes have passed the call on. Else the backward pass would ask those again."""
    if torch_internals.subclasses_are_asked():
        return given
    return {name: one.as_subclass(Tensor) if have_memory([one]) else one for name, one in given.items()}
