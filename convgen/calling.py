"""From a public function's arguments to a spec and a call."""

from typing import Any

from torch import Tensor

from convgen.codegen import values
from convgen.codegen.errors import SpecError
from convgen.codegen.spec import Spec
from convgen.runtime import entry
from convgen.runtime.call import Call, Facts


def call(
    op: str, tensors: dict[str, Any], channel_axis: Any = 1, channels_last: bool | None = None, **keys: Any
) -> Any:
    """Runs `op` with a spec's `keys`. `channels_last` overrides the rule for the result's layout."""
    given: dict[str, Tensor] = {
        name: tensor for name, tensor in tensors.items() if tensor is not None or name not in ("bias", "residual")
    }
    return entry.run(op, _resolve, _Options(op, channel_axis, channels_last, keys), given)


class _Options:
    """Arguments as a key. They compare by their text, since lists have no hash and 1 == 1.0 == True."""

    __slots__ = ("given", "text")

    def __init__(self, *given: Any) -> None:
        self.given, self.text = given, repr(given)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        # An object without a repr of its own shows as <... at address>, which says nothing of its value.
        return isinstance(other, _Options) and self.text == other.text and "<" not in self.text


def _resolve(options: _Options, given: dict[str, Facts]) -> Call:
    op, channel_axis, channels_last, keys = options.given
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
    if op.startswith("adaptive") and values.is_sequence(wanted := keys["output_size"]) and len(wanted) == dims:
        sizes = shape[2:] if channel_axis == 1 else shape[1:-1]
        keys = {
            **keys,
            "output_size": [size if cells is None else cells for cells, size in zip(wanted, sizes, strict=True)],
        }
    return entry.make_call(
        Spec(op, dims=dims, _channel_axis=channel_axis, **keys), None, channel_axis, given, channels_last
    )
