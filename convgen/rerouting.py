"""`convgen.override()`: inside it, PyTorch's convolutions and pools are convgen's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from convgen import functional
from convgen.codegen.errors import SpecError
from convgen.runtime import tracing
from convgen.runtime.base import scopes, subclasses
from convgen.runtime.pytorch import graphs

Function = Callable[..., Any]


def _table() -> dict[str, tuple[Function, Function]]:
    """By a name that a graph can hold: PyTorch's function, and what stands in for it."""

    def with_indices(ours: Function, before: int) -> Function:
        return lambda *given, **keys: ours(*given[:before], **keys | {"return_indices": True})

    table = {name: (getattr(F, name), getattr(functional, name)) for name in functional.__all__}
    for dims in (1, 2, 3):
        for name, before in ((f"max_pool{dims}d", 6), (f"adaptive_max_pool{dims}d", 2)):
            table[f"{name}_with_indices"] = (getattr(F, f"{name}_with_indices"), with_indices(table[name][1], before))
        table[f"torch.max_pool{dims}d"] = (getattr(torch, f"max_pool{dims}d"), table[f"max_pool{dims}d"][1])
    for name, same in (("max_pool1d_with_indices",) * 2, ("adaptive_max_pool1d", "adaptive_max_pool1d_with_indices")):
        table[f"torch.{name}"] = (getattr(torch, name), table[same][1])
    return table


FUNCTIONS = _table()
NAMES = {theirs: name for name, (theirs, _) in FUNCTIONS.items()}


class Rerouting(TorchFunctionMode):
    def __init__(self, block: scopes.Block | None = None) -> None:
        super().__init__()
        self._block = block

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, keys = NAMES.get(func), kwargs or {}
        if name is None:
            return func(*args, **keys)
        has_subclass = types not in ((), (Tensor,))
        # PyTorch asks the subclass next, with this mode still on. So what the subclass passes on is rerouted.
        if torch.compiler.is_dynamo_compiling():
            if has_subclass and subclasses.must_see_call(types):
                return NotImplemented
            return graphs.add_plain_call("convgen.rerouting:reroute", (name, args, keys), {})
        if self._block:
            self._block.repeat_in_recomputation()
        if scopes.own_operators.is_raised():
            return func(*args, **keys)
        return NotImplemented if has_subclass and subclasses.must_see_call(types) else reroute(name, args, keys)


@contextmanager
def override() -> Iterator[None]:
    """Inside, on this thread, the convolutions and pools of `torch.nn.functional` are `convgen.functional`'s."""
    with Rerouting(scopes.Block("override", override)):
        yield


def reroute(name: str, arguments: tuple[Any, ...], keys: dict[str, Any]) -> Any:
    theirs, ours = FUNCTIONS[name]
    x = arguments[0] if arguments else keys.get("input")
    with scopes.own_operators.raised():
        return ours_or_theirs(name, x, lambda: ours(*arguments, **keys), lambda: theirs(*arguments, **keys))


def ours_or_theirs(name: str, x: Any, ours: Callable[[], Any], theirs: Callable[[], Any]) -> Any:
    """What convgen refuses goes to PyTorch, with the reason in any trace. Not under `triton`, or in a Stream."""
    # A proxy of `torch.fx` is no tensor, and TorchScript's tracer would take convgen's sizes for constants.
    if not isinstance(x, Tensor) or (torch.jit.is_tracing() and scopes.current_backend() != "triton"):  # type: ignore[attr-defined]
        return theirs()
    if x.is_floating_point():
        try:
            return ours()
        except SpecError as refusal:
            if scopes.current_backend() == "triton" or scopes.stream.get():
                raise
            reason = str(refusal)
    else:
        reason = f"convgen has no kernels for {x.dtype}"
    result = theirs()
    op = name.removeprefix("torch.").removesuffix("_with_indices")[:-2]
    tracing.record(tracing.Record.on_torch(op, "forward", None, reason))
    return result
