"""The keys that treat the first spatial axis as a row of tokens: ids, carried state, and recomputation."""

from dataclasses import replace
from typing import Any, TypeVar

from convgen.codegen.errors import SpecError
from convgen.codegen.specs.description import Description

Described = TypeVar("Described", bound=Description)

TENSORS = ("sequence_ids", "state", "state_slots", "state_positions")  # each is a key, and a tensor of a call
INDICES = ("sequence_ids", "state_slots", "state_positions")  # those that hold integers


def declared(spec: Description) -> tuple[str, ...]:
    """Which of `TENSORS` a call has."""
    return tuple(name for name in TENSORS if getattr(spec, name) is not None and getattr(spec, name) is not False)


def check(spec: Description) -> None:
    if spec.state is None and (stray := [key for key in ("state_slots", "state_positions") if getattr(spec, key)]):
        raise SpecError(f"{stray[0]} says where tokens lie in a state, but there is none. Give state, or remove it.")
    if not spec.sequential:
        return
    key = next(iter(declared(spec)), "return_prefix" if spec.return_prefix else "recompute")
    others = {"prologue": spec.prologue, "moments": spec.moments, "out_dtype": spec.out_dtype}
    others["upsample"] = spec.window.upsamples
    if spec.state is not None:
        key, others = "state", others | {one: getattr(spec, one) for one in ("prefix", "sequence_ids", "return_prefix")}
    if other := next((name for name, is_set in others.items() if is_set), None):
        raise SpecError(f"{key} cannot be combined with {other}. Remove one of them.")
    axis, carries = spec.window.axes[0], "return_prefix" if spec.return_prefix else "state" * (spec.state is not None)
    if carries and not spec.is_causal:
        raise SpecError(
            f'{carries} needs padding = "causal" with zeros, and stride 1, on the first spatial axis. '
            "For other layers, use convgen.Stream."
        )
    if spec.sequence_ids and spec.margins is None:
        raise SpecError(
            "sequence_ids needs one result for each token. On the first spatial axis, use stride 1 and "
            'padding = "causal" or "same", with zeros.'
        )
    if spec.state is not None and spec.state < axis.extent - 1:
        raise SpecError(
            f"a state of {spec.state} columns is too short for a window of {axis.extent}. "
            f"Use {axis.extent - 1} or more."
        )


def restated(spec: Described) -> Described:
    """The plain convolution that does its arithmetic, where the sequence kernels do not.

    A state gives it a prefix. With ids, each token's taps are laid side by side, so that they can be left out singly.
    """
    plain: dict[str, Any] = {"sequence_ids": False, "return_prefix": False, "recompute": False, "shapes": ()}
    plain |= {"state_slots": False, "state_positions": False}
    changes: dict[str, Any] = {"prefix": spec.window.axes[0].extent - 1} if spec.state is not None else {}
    if spec.sequence_ids:
        firsts = {"stride": spec.kernel_size[0], "dilation": 1, "padding": (0, 0)}
        changes = {key: (first, *getattr(spec, key)[1:]) for key, first in firsts.items()} | {"prefix": 0}
        # An operand that varies by token is masked like the result, and so varies by row.
        changes["operands"] = {name: (*axes, *["batch"] * ("spatial" in axes)) for name, axes in spec.operands}
    types = dict(spec.dtypes)
    plain["dtypes"] = {name: own for name, own in types.items() if name not in ("weight", "bias", *INDICES)}
    if "weight" in types:  # all is widened to the type of the sums
        plain |= {"dtypes": (), "dtype": "float64" if "float64" in (spec.dtype, types["weight"]) else "float32"}
    return replace(spec, state=None, **plain, **changes)


def restated_shape(spec: Description, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:2], shape[2] * spec.kernel_size[0], *shape[3:]) if spec.sequence_ids else shape
