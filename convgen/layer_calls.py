"""A layer's call as plain values, which `torch.fx` and TorchScript can record.

Pickled graphs name `layer` and `layer_with_indices`, and saved scripts name the operator. Both hold the text.
"""

import json
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting  # type: ignore[attr-defined]

from convgen import calling, functional
from convgen.codegen.errors import SpecError
from convgen.codegen.specs import values
from convgen.runtime.base import torch_internals

FORMAT = 1
_FUNCTIONS = frozenset(functional.__all__)


def run(name: str, dims: int, tensors: dict[str, Any], keys: dict[str, Any]) -> Any:
    """`name` is one of `convgen.functional`, or an op. `output_size` may be the result's whole shape."""
    if name in _FUNCTIONS:
        return getattr(functional, name)(*tensors.values(), **keys)
    sizes = keys.get("output_size")
    if sizes is not None and values.is_sequence(sizes) and len(sizes) == tensors["x"].ndim:
        keys = keys | {"output_size": list(sizes[-dims:])}
    return functional.call_as_torch(name, dims, tensors, **keys)


def text(name: str, dims: int, keys: dict[str, Any]) -> str:
    table = {"format": FORMAT, "name": name, "dims": dims, "keys": keys}
    return json.dumps(table, default=lambda array: array.tolist())


@lru_cache(maxsize=4096)
def _parse(call: str) -> tuple[str, int, Any]:
    try:
        if (table := json.loads(call))["format"] == FORMAT:
            return table["name"], table["dims"], _as_tuples(list(table["keys"].items()))
    except (json.JSONDecodeError, AttributeError, KeyError, TypeError):
        pass
    raise SpecError(f"a scripted layer is not in format {FORMAT}. Upgrade convgen, or script it again with this one.")


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


@torch_internals.constant_in_graphs  # Dynamo cannot trace the parser, and takes only tuples for constants
def _read(call: str) -> tuple[str, int, Any]:
    return _parse(call)


def _operator(call: str, x: Tensor, second: Tensor | None, bias: Tensor | None, sizes: list[int] | None) -> Any:
    name, dims, keys = _read(call)
    if name.startswith("conv"):
        tensors = calling.conv_tensors(x, second, bias)
    else:
        tensors = {"x": x} if second is None else {"x": x, "indices": second}
    result = run(name, dims, tensors, dict(keys) if sizes is None else dict(keys) | {"output_size": sizes})
    return list(result) if isinstance(result, tuple) else [result]


def layer(call: str, x: Tensor, second: Tensor | None, bias: Tensor | None, sizes: list[int] | None) -> Tensor:
    """`call` is from `text`. `second` is a convolution's weight, or max_unpool's indices."""
    if is_scripting():
        results: list[Tensor] = torch.ops.convgen.layer(call, x, second, bias, sizes)
    else:  # Dynamo must see convgen's own call, for the settings that it depends on
        results = _operator(call, x, second, bias, sizes)
    return results[0]


def layer_with_indices(call: str, x: Tensor) -> tuple[Tensor, Tensor]:
    if is_scripting():
        results: list[Tensor] = torch.ops.convgen.layer(call, x, None, None, None)
    else:
        results = _operator(call, x, None, None, None)
    return results[0], results[1]


_library = torch.library.Library("convgen", "FRAGMENT")
_library.define("layer(str call, Tensor x, Tensor? second, Tensor? bias, int[]? output_size) -> Tensor[]")
_library.impl("layer", _operator, "CompositeImplicitAutograd")
