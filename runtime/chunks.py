"""One op on the next chunk of its first spatial axis. Here every tensor has its channels second."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.planning.view import is_channels_last
from convgen.codegen.specs import geometry, pieces, sequences
from convgen.codegen.specs.padding import Pair
from convgen.codegen.specs.pieces import Line, Piece
from convgen.codegen.specs.spec import Spec
from convgen.runtime.base.memo import Memo, key_of
from convgen.runtime.base.tensors import TORCH_DTYPES, Tensors, joined_along, under_autocast
from convgen.runtime.calls.checks import check_operands, check_types, describe, facts
from convgen.runtime.calls.request import (
    Request,
    Resolver,
    channels_back,
    channels_second,
    through_prologue,
    with_all_axes,
)
from convgen.runtime.pytorch import distributed

Run = Callable[[Resolver, tuple[Any, ...], Tensors], Any]
Results = tuple[Tensor, ...]

_SHORT = 4  # times the past: joining a chunk up to this long costs less than a second call

_known: Memo[tuple[Any, ...], "Chunked"] = Memo(1024)


@dataclass(frozen=True)
class Past:
    cells: int = 0  # that have arrived
    start: int = 0  # the first that is kept
    parts: tuple[Tensor, ...] = ()
    dtype: torch.dtype | None = None

    def detached(self) -> "Past":
        return replace(self, parts=tuple(part.detach() for part in self.parts))

    def since(self, start: int) -> list[Tensor]:
        parts, at = [], self.start
        for part in self.parts:
            if at + part.shape[2] > start:
                parts.append(part[:, :, start - at :] if start > at else part)
            at += part.shape[2]
        return parts

    def followed_by(self, x: Tensor, start: int, last: bool) -> "Past":
        """It holds copies, so it keeps no chunk alive, and the caller may fill a chunk's memory again."""
        old, new = self.since(start), [x[:, :, max(start - self.cells, 0) :]] * (start < self.cells + x.shape[2])
        if any(part.requires_grad for part in (*old, *new)):
            # Were they joined, each step's graph would hold on to the one before, without end.
            parts = [*old, *(part.clone() for part in new)]
        else:
            parts = [joined_along([*old, *new], 2, last)] if new else old
        return Past(self.cells + x.shape[2], start, tuple(parts), x.dtype)


def chunked(subject: str, resolve: Resolver, arguments: tuple[Any, ...], given: Tensors) -> "Chunked":
    described = describe(subject, given)
    key = (resolve, key_of(arguments), *described.items())
    if (op := _known.get(key)) is None:
        request = resolve(*arguments, described)
        with blame(subject):
            op = Chunked(request, under_autocast(given))
        if key[1] is not None:
            _known.keep(key, op)
    return op


class Chunked:
    """For chunks of one shape. What depends on autocast is left to the calls that it makes."""

    def __init__(self, request: Request, given: Tensors) -> None:
        spec, self._moves = request.spec, request.channel_axis != 1
        self._line, self.axis = _line(spec), 1 if self._moves else 2
        check_types(spec, {name: facts(name, one) for name, one in given.items()})
        x = (channels_second(given) if self._moves else given)["x"]
        weight = tuple(given["weight"].shape) if "weight" in given else None
        enough = self._line.axis.extent + sum(map(abs, self._line.pads)) + 1
        self._sizes = geometry.resolve(spec, (*x.shape[:2], enough, *x.shape[3:]), weight, request.channel_axis)
        lies_last = is_channels_last(x.shape, x.stride()) or (self._moves and x.shape[1] == 1)
        self._last = lies_last if request.channels_last is None else request.channels_last
        self._whole, self._request = spec, replace(request.without_prologue(), channel_axis=1, channels_last=self._last)
        self._takes_prefix = spec.op == "conv" and not spec.window.upsamples
        axis = self._line.axis
        self.may_follow_a_pad = not (spec.transposed or axis.before) and axis.extent > axis.stride
        self._resolvers: dict[object, Resolver] = {}
        self.described = {
            "the op": spec.op,
            "a batch of": x.shape[0],
            "a channel count of": x.shape[1],
            "other axes of": tuple(x.shape[3:]),
            "a weight of": weight,
            "the device": x.device,
            **{key: getattr(spec, key) for key in ("kernel_size", "stride", "dilation", "padding", "upsample")},
        }

    def advance(self, run: Run, past: Past, given: Tensors) -> tuple[Any, Past]:
        """The positions that this chunk completes, which may be none."""
        given, length = under_autocast(given), given["x"].shape[self.axis]
        positions = range(self._ready(past.cells), self._ready(past.cells + length))
        self._check(given, past, length, len(positions))
        given = through_prologue(self._whole, channels_second(given) if self._moves else given)
        results = self._results(run, past, given, positions) if positions else self._nothing(given)
        results = channels_back(results) if self._moves else results
        start = max(self._line.first_cell(positions.stop), 0)
        return results if len(results) > 1 else results[0], past.followed_by(given["x"], start, self._last)

    def _ready(self, cells: int) -> int:
        """A reflection waits for the cells that it mirrors."""
        line = self._line
        return (
            0 if line.axis.mode == "reflect" and cells * line.axis.upsample <= line.pads[0] else line.positions(cells)
        )

    def _folds(self, position: int) -> bool:
        return self._line.axis.mode != "zeros" and self._line.first_cell(position) < 0

    def _check(self, given: Tensors, past: Past, cells: int, positions: int) -> None:
        shapes = (self._sizes.input_shape, cells), (self._sizes.result_shape, positions)
        source, result = ((*shape[:2], count, *shape[3:]) for shape, count in shapes)
        with blame(self._whole.subject):
            if past.dtype not in (None, given["x"].dtype):
                raise SpecError(f"x has dtype {given['x'].dtype}, but earlier chunks had {past.dtype}. Cast it.")
            check_operands(self._whole, {name: one.shape for name, one in given.items()}, source, result, self._moves)

    def _results(self, run: Run, past: Past, given: Tensors, positions: range) -> Results:
        line, seen = self._line, past.cells
        size, folds = seen + given["x"].shape[2], self._folds(positions.start)
        if folds:  # the padding needs the first cells, and they are all still here
            piece = Piece(range(size), (line.pads[0] - positions.start * line.axis.stride, 0))
        else:
            piece = line.piece(positions, size)
        kept = seen - piece.cells.start
        is_short = len(piece.cells) <= (1 + _SHORT) * kept
        if folds or self._takes_prefix or kept <= 0 or is_short or distributed.has_any(given):
            return self._call(run, past, given, piece, folds)
        # Only the first positions need the past. A second call gives them, so that the chunk is not copied.
        results = self._call(run, past, given, line.piece(positions, size, range(seen, size)))
        first = range(positions.start, min(line.first_position(seen), positions.stop))
        operands = self._request.spec.arguments.keys() - {"bias"}
        cut = {name: with_all_axes(given[name], given["x"].ndim)[:, :, : len(first)] for name in operands}
        return tuple(map(_overwritten, results, self._call(run, past, given | cut, line.piece(first, size))))

    def _call(self, run: Run, past: Past, given: Tensors, piece: Piece, folds: bool = False) -> Results:
        cells, pads, prefix = piece.cells, piece.pads, 0
        x = given["x"][:, :, max(cells.start - past.cells, 0) : max(cells.stop - past.cells, 0)]
        before = past.since(cells.start)
        if before and self._takes_prefix and x.shape[2]:
            prefix = past.cells - cells.start
            given = given | {"prefix": joined_along(before, 2, self._last) if len(before) > 1 else before[0]}
        elif before:
            x = joined_along([*before, x], 2, self._last)[:, :, : len(cells)]
        result = run(self._resolver(pads, folds, prefix), (), given | {"x": x})
        if not isinstance(result, tuple):
            return (result,)
        values, indices = result
        return values, torch.where(indices < 0, indices, indices + cells.start * math.prod(x.shape[3:]))

    def _resolver(self, pads: Pair, folds: bool, prefix: int) -> Resolver:
        if (found := self._resolvers.get(key := (pads, folds, prefix))) is None:
            crops = dict(enumerate(self._sizes.pads)) if self._line.transposed else {}
            spec = pieces.restated(self._request.spec, crops | {0: (pads[0] + prefix, pads[1])}, folds, prefix)
            found = self._resolvers[key] = replace(self._request, spec=spec).resolver()
        return found

    def _nothing(self, given: Tensors) -> Results:
        spec, x, (batch, channels, _, *others) = self._whole, given["x"], self._sizes.result_shape
        shape = (batch, channels, 0, *others)
        result = x.new_empty(shape, dtype=TORCH_DTYPES[spec.out_dtype] if spec.out_dtype else x.dtype)
        if torch.is_grad_enabled() and result.itemsize > 1:  # so that a loss on this step alone has a backward pass
            result = sum((one[None][:0].sum().to(result.dtype) for one in given.values() if one.requires_grad), result)
        return (result, x.new_empty(shape, dtype=torch.int64)) if spec.return_indices else (result,)


def _line(spec: Spec) -> Line:
    """The first spatial axis, if no position there depends on cells that come later or on the input's end."""
    axis, outside = spec.window.axes[0], "Call it on the joined result, outside the stream."
    if spec.kernel_size is None:
        raise SpecError(f"its windows follow from the whole input's size, which a Stream does not know. {outside}")
    if spec.moments:
        raise SpecError(f"moments cover the whole input, which a Stream does not have. {outside}")
    if spec.prefix:
        raise SpecError("a Stream keeps the prefix itself. Remove prefix=.")
    if spec.return_prefix or sequences.declared(spec):
        key = next(iter(sequences.declared(spec)), "return_prefix")
        raise SpecError(f"a Stream keeps one sequence's state itself, so it cannot go with {key}. Leave the stream.")
    if axis.before is None or axis.after is None:
        cause = (
            "output_size"
            if spec.output_size
            else "ceil_mode"
            if spec.ceil_mode
            else f'"{spec.padding[0]}" with a stride'
        )
        raise SpecError(
            f'{cause} depends on where the input ends, which a Stream does not know. Use padding = "causal".'
        )
    if axis.mode == "circular":
        raise SpecError('"circular" padding needs the input\'s end, which a Stream does not have. Use another mode.')
    if spec.transposed and axis.after < (overlap := axis.extent - axis.stride):
        raise SpecError(
            f"the next chunk would add to the last {overlap - axis.after} cells of a Stream's result. "
            f'Use padding = "causal" on the first spatial axis, which crops {overlap} from its end.'
        )
    if not spec.transposed and axis.after > 0:
        raise SpecError(
            f"padding {(axis.before, axis.after)} on the first spatial axis looks ahead, which a Stream cannot. "
            'Pad only before that axis, as with padding = "causal".'
        )
    return Line(axis, (axis.before, axis.after), spec.transposed)


def _overwritten(whole: Tensor, first: Tensor) -> Tensor:
    if whole.requires_grad or first.requires_grad:  # the backward pass may read the whole as it was
        return whole.slice_scatter(first, 2, 0, first.shape[2])
    whole[:, :, : first.shape[2]] = first
    return whole
