"""From a public function's arguments to a spec and a call."""

from collections.abc import Mapping
from typing import Any

from torch import SymFloat, SymInt, dtype
from torch.compiler import is_dynamo_compiling

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import sequences, values
from convgen.codegen.specs.epilogue import argument
from convgen.codegen.specs.epilogue_keys import varying
from convgen.codegen.specs.spec import Spec
from convgen.runtime import entry
from convgen.runtime.calls.checks import Facts
from convgen.runtime.calls.request import Request
from convgen.runtime.pytorch import graphs


def call(op: str, tensors: dict[str, Any], channel_axis: Any, keys: dict[str, Any]) -> Any:
    """Runs `op` with a spec's `keys`. `tensors` leaves out those that are optional and absent."""
    if is_dynamo_compiling():
        return graphs.add_call("convgen.calling:call", op, tensors, channel_axis, keys)
    return entry.run(op, resolve, (op, channel_axis, None, keys), tensors)


def conv_tensors(x: Any, weight: Any, bias: Any, residual: Any = None, prefix: Any = None) -> dict[str, Any]:
    """A convolution's tensors, as `call` takes them."""
    tensors = {"x": x, "weight": weight}
    if bias is not None:
        tensors["bias"] = bias
    if residual is not None:
        tensors["residual"] = residual
    if prefix is not None:
        tensors["prefix"] = prefix
    return tensors


def add_fused(op: str, tensors: dict[str, Any], keys: dict[str, Any], own: Any, **fused: Any) -> None:
    """Adds the `fused` keys that are given to a call's `keys`, and its `own` operands to the `tensors`."""
    if not isinstance(own, Mapping | None):
        raise SpecError(f'{op}: operands is a {type(own).__name__}. Pass tensors by name, as in {{"gain": gain}}.')
    # By its name, a dtype can be part of a key or of a graph.
    named = {key: str(one).removeprefix("torch.") if isinstance(one, dtype) else one for key, one in fused.items()}
    keys |= {key: value for key, value in named.items() if value is not None} | {"operands": list(own or ())}
    tensors |= {argument(name): tensor for name, tensor in (own or {}).items()}


def resolve(
    op: str, channel_axis: Any, channels_last: bool | None, keys: dict[str, Any], given: dict[str, Facts]
) -> Request:
    """`channels_last` overrides the rule for the result's layout, and a key of that name overrides both."""
    shape = tuple(given["x"][0])
    dims = len(shape) - 2
    if not 1 <= dims <= values.MAX_DIMS:
        raise SpecError(
            f"{op}: input {shape} has {len(shape)} axes. Give a batch axis, a channel axis and 1 to "
            f"{values.MAX_DIMS} spatial axes."
        )
    if type(channel_axis) is not int or channel_axis not in (1, -1):
        raise SpecError(f"{op}: channel_axis = {values.show(channel_axis)} is not allowed. Use 1 or -1.")
    if "weight" in given:
        weight = tuple(given["weight"][0])
        if len(weight) != len(shape) or 0 in weight:
            raise SpecError(
                f"{op}: weight {weight} does not suit input {shape}, which has "
                f"{values.spatial_axes(dims, channel_axis)}. Give it {len(shape)} non-empty axes, and x a batch axis "
                "if it has none."
            )
        keys = {**keys, "kernel_size": weight[2:], "bias": "bias" in given, "residual": "residual" in given}
    if "operands" in keys:
        keys["operands"] = {
            name: varying(given[argument(name)][0], dims, channel_axis == -1) for name in keys["operands"]
        }
    if "prefix" in given:
        keys["prefix"] = given["prefix"][0][2 if channel_axis == 1 else 1] if len(given["prefix"][0]) > 2 else 0
    keys = keys | {name: True for name in sequences.INDICES if name in given}
    if "state" in given:
        keys["state"] = int(given["state"][0][2 if channel_axis == 1 else 1]) if len(given["state"][0]) > 2 else True
    wanted: Any = keys.get("output_size")
    if op.startswith("adaptive") and values.is_sequence(wanted) and len(wanted) == dims:
        sizes = shape[2:] if channel_axis == 1 else shape[1:-1]
        wanted = [size if cells is None else cells for cells, size in zip(wanted, sizes, strict=True)]
    keys = {key: _specialised(value) for key, value in keys.items()}
    symbolic, channels_last = None, keys.pop("channels_last", channels_last)
    if (
        isinstance(named := keys.get("out_dtype"), str)
        and named in values.DTYPES
        and f"torch.{named}" == str(given["x"][2])
    ):
        del keys["out_dtype"]
    if wanted is not None:
        keys["output_size"], symbolic = _without_symbols(wanted, dims)
    spec = Spec(op, dims=dims, _channel_axis=channel_axis, **keys)
    return Request(spec, None, channel_axis, channels_last, symbolic)


def _specialised(value: Any) -> Any:
    """A number that Dynamo has made symbolic is part of a kernel's source."""
    if isinstance(value, list | tuple) and any(isinstance(one, SymFloat) for one in value):
        return [_specialised(one) for one in value]
    return float(value) if isinstance(value, SymFloat) else value


def _without_symbols(sizes: Any, dims: int) -> tuple[Any, tuple[int, ...] | None]:
    """An `output_size` that a spec can hold, and the true one if that is symbolic."""
    listed = list(sizes) if isinstance(sizes, list | tuple) else [sizes] * dims
    if not any(isinstance(size, SymInt) for size in listed):
        return sizes, None
    return [1 if isinstance(size, SymInt) else size for size in listed], tuple(listed)
