"""Keeps Dynamo out of a function."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def untraced(function: Callable[P, T]) -> Callable[P, T]:
    """For what no graph can hold, and what PyTorch calls back. Unlike `disable`, it does not import Dynamo."""

    @wraps(function)
    def wrapper(*arguments: P.args, **keys: P.kwargs) -> T:
        if torch.compiler.is_dynamo_compiling():
            result: T = torch.compiler.disable(function)(*arguments, **keys)
            return result
        return function(*arguments, **keys)

    return wrapper
