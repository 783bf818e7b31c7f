"""Finds the methods of a module that can reach one of PyTorch's convolutions or pools, from the names in their code."""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from convgen import rerouting

_NAMES = frozenset(name.removeprefix("torch.") for name in rerouting.FUNCTIONS)


def methods(module: nn.Module) -> set[str]:
    """Public ones by their own names. `forward` stands for private ones, and for functions kept as attributes."""
    kind: type = type(module)
    names = set(_reaching_methods(kind))
    if any(_reaches(value, set()) for value in vars(module).values()):
        names.add("forward")
    return names


@lru_cache(maxsize=1024)
def _reaching_methods(kind: type) -> frozenset[str]:
    owners = [owner for owner in kind.__mro__ if owner not in (nn.Module, object)]
    if kind.__module__ == "convgen.nn":  # its twin in `torch.nn` runs only what convgen leaves to PyTorch
        return frozenset()
    names = set()
    for owner in owners:
        for name, value in vars(owner).items():
            if not name.startswith("__") and _reaches(getattr(value, "fget", value), set()):
                public = inspect.isfunction(inspect.getattr_static(kind, name)) and not name.startswith("_")
                names.add(name if public else "forward")
    return frozenset(names)


def _reaches(value: Any, seen: set[types.CodeType]) -> bool:
    """Whether it is one of PyTorch's functions, or its code names one, itself or in the functions that it names."""
    if isinstance(value, partial):
        return any(_reaches(part, seen) for part in (value.func, *value.args, *value.keywords.values()))
    if isinstance(value, staticmethod | classmethod | types.MethodType):
        value = value.__func__
    if isinstance(value, type) and issubclass(value, torch.autograd.Function):
        value = value.forward
    if isinstance(value, types.FunctionType) and str(value.__module__).startswith("convgen."):
        return False
    if isinstance(value, types.BuiltinFunctionType | types.FunctionType) and value in rerouting.NAMES:
        return True
    if not isinstance(value, types.FunctionType) or value.__code__ in seen:
        return False
    seen.add(value.__code__)
    names = set(_names_in(value.__code__))
    return not _NAMES.isdisjoint(names) or any(_reaches(named, seen) for named in _named_by(value, names))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _named_by(function: Callable[..., Any], names: set[str]) -> Iterator[Any]:
    """Its defaults, closure and globals, and what it takes from modules other than PyTorch's."""
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty one
            yield cell.cell_contents
    for value in (function.__globals__[name] for name in names & function.__globals__.keys()):
        yield value
        if isinstance(value, dict | list | tuple):
            yield from value.values() if isinstance(value, dict) else value
        elif isinstance(value, type) and not issubclass(value, nn.Module):
            yield from (inspect.getattr_static(value, name, None) for name in names)
        if isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] not in ("torch", "convgen"):
            yield from (vars(value)[name] for name in names & vars(value).keys())
