"""A spec: everything about an op that is known before it is called, checked once and frozen."""

from dataclasses import KW_ONLY, InitVar, dataclass, replace
from typing import Any

from convgen.codegen.errors import blame
from convgen.codegen.specs import checks, geometry
from convgen.codegen.specs.description import Description
from convgen.codegen.specs.epilogue import Epilogue


@dataclass(frozen=True)
class Spec(Description):
    """One op, with the keys of a spec file's table (docs/specs.md).

    Values are given as in a file or a call, and stored in one form: a tuple with an entry per spatial axis, a
    (before, after) pair for numeric padding, lower-case words. Equal specs therefore compare equal.
    """

    _: KW_ONLY
    _channel_axis: InitVar[int] = 1  # of the call that it describes, so that messages number axes as the caller does

    def __post_init__(self, _channel_axis: int) -> None:
        with blame(self.subject):
            checks.settle(self, _channel_axis)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of 0.1.0 holds only the epilogue's parts, and no upsampling."""
        epilogue = Epilogue(state["bias"], state["residual"], state["activation"])
        vars(self).update({"epilogue": epilogue, "upsample": (1,) * state["dims"]} | state)

    @property
    def weight_shape(self) -> tuple[int, ...] | None:
        if self.pool or self.in_channels is None or self.out_channels is None:
            return None
        return geometry.weight_shape(self, self.in_channels, self.out_channels)

    @property
    def of_kernels(self) -> "Spec":
        """Without what no kernel does for it: the moments of each sample of a sparse tensor."""
        return replace(self, moments=None) if self.sparse and self.moments == "instance" else self

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The result's shape for an input of (batch, channels, *spatial)."""
        with blame(self.subject):
            return geometry.resolve(self, tuple(shape)).result_shape
