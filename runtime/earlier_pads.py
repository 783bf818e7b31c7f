"""PyTorch's own layers are made causal by `F.pad`. A stream must know which of a layer's cells are that padding."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from convgen.codegen.errors import SpecError
from convgen.runtime.base import torch_internals
from convgen.runtime.base.tensors import have_memory
from convgen.runtime.base.untraced import untraced

# By axis, counted from the end: the cells before, or why a stream cannot take that axis. None where the trail is lost.
Amounts = dict[int, int | str] | None


class EarlierPads(TorchFunctionMode):
    """Follows each padded tensor through the operators that keep its shape, or only reorder its axes."""

    def __init__(self) -> None:
        super().__init__()
        self._amounts, self._layers = WeakIdKeyDictionary(), 0
        self._entering: list[Tensor] = []  # the function that is running, inside which this mode sees nothing

    @untraced
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keys, layers = kwargs or {}, self._layers
        padded = [one for one in _tensors([*args, *keys.values()]) if one in self._amounts]
        self._entering = padded
        try:
            result = func(*args, **keys)
        finally:
            self._entering = []
        if func in (*torch_internals.PADS, torch.constant_pad_nd):
            self._note(result, *args, **keys)
        elif padded and layers == self._layers:  # or else it was rerouted to a layer, which has used the padding up
            for one in _tensors([result]):
                self._amounts[one] = self._inherited(padded, one)
        return result

    def _inherited(self, sources: list[Tensor], result: Tensor) -> Amounts:
        found = [_followed(self._amounts[source], source, result) for source in sources]
        return found[0] if all(each == found[0] for each in found) else None

    def before(self, x: Tensor, axis: int) -> int:
        amounts = self._inherited(self._entering, x) if self._entering else self._amounts.get(x, {})
        cells = "comes from F.pad by a way that hides its axes" if amounts is None else amounts.get(axis - x.ndim, 0)
        if isinstance(cells, str):
            raise SpecError(
                f"x {cells}, but a Stream's chunks have no ends of their own. Pad only before the first spatial axis, "
                'just before the layer, or give the layer padding = "causal".'
            )
        return int(cells)

    def forget(self, results: Any) -> None:
        """Those of a layer."""
        self._layers += 1
        for one in _tensors([results]):
            self._amounts.pop(one, None)

    def _note(self, result: Tensor, input: Tensor, pad: Sequence[int], mode: Any = None, *_: Any, **__: Any) -> None:
        if (earlier := self._amounts.get(input, {})) is None:
            self._amounts[result] = None
            return
        amounts = dict(earlier)
        for back, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), start=1):
            if before < 0 or after or (before and mode == "circular"):
                amounts[-back] = f"was padded by {(before, after)}{' in a circle' * (mode == 'circular')}"
            elif before and isinstance(known := amounts.get(-back, 0), int):
                amounts[-back] = known + before
        if amounts:
            self._amounts[result] = amounts


def _followed(amounts: Amounts, source: Tensor, result: Tensor) -> Amounts:
    if amounts is None:
        return None
    theirs, ours = (list(zip(one.shape, one.stride(), strict=True)) for one in (source, result))
    if theirs != ours and sorted(theirs) == sorted(ours) and _share_memory(source, result):
        is_clear = all(ours.count(theirs[axis]) == 1 for axis in amounts)
        return {ours.index(theirs[axis]) - len(ours): cells for axis, cells in amounts.items()} if is_clear else None
    return amounts if result.shape[-source.ndim :] == source.shape else None


def _share_memory(one: Tensor, other: Tensor) -> bool:
    return have_memory([one, other]) and one.data_ptr() == other.data_ptr()


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, Tensor):
            yield value
