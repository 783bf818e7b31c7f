"""A dictionary for what can be worked out again, so that a long run cannot fill the memory."""

import math
import re
from typing import Any, TypeVar

import numpy
import torch

K = TypeVar("K")
V = TypeVar("V")

_MOST_ENTRIES = 64  # of an array in a key. No argument has more


class Memo(dict[K, V]):
    """Another thread may drop any key at any time, so read with `get`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def keep(self, key: K, value: V) -> V:
        self[key] = value
        if len(self) > self.limit:
            for oldest in list(self)[: -(-self.limit // 8)]:
                self.pop(oldest, None)
        return value


def key_of(value: object) -> str | None:
    """Text that only equal values have, if there is any. An object without a repr shows as <... at address>."""
    text = repr(value)
    if _shows_arrays(text):
        text = repr(_listed(value))
    has_object = "<" in text and "<" in re.sub(r"'[^']*'", "", text)  # in quotes, it is an expression's comparison
    return None if has_object or _shows_arrays(text) else text


def _shows_arrays(text: str) -> bool:
    """Their reprs may be cut or rounded."""
    return "array(" in text or "tensor(" in text


def _listed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _listed(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [_listed(one) for one in value]
    is_array = type(value) is numpy.ndarray or (type(value) is torch.Tensor and value.is_cpu and not value.is_sparse)
    if is_array and math.prod(value.shape) <= _MOST_ENTRIES:
        return str(value.dtype), value.tolist()
    return value
