"""Folds what only moves a convolution's window: a pad, a join with earlier cells or an upsampling, and a crop."""

import inspect
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import padding, values
from convgen.fusion import operators, safety
from convgen.fusion.nodes import Convolution, name_of, note, value_of
from convgen.runtime.base import torch_internals
from convgen.runtime.pytorch import graph_node

_MOST_FACTOR = 8  # PyTorch finds a cell by a rounded reciprocal, which is wrong for some larger ones
_PARAMETERS = ("input", "pad", "mode", "value")
_MODES = {"constant": "zeros", "reflect": "reflect", "replicate": "replicate", "circular": "circular"}


def padded(convolution: Convolution, node: fx.Node) -> Iterator[tuple[Convolution, list[fx.Node]]]:
    pad, keys = convolution.tensors["x"], convolution.keys
    dims = value_of(convolution.tensors["weight"]).ndim - 2
    given = read_pad(pad, dims)
    if not (
        given and _reads_it_as_it_is(convolution) and given["value"] in (None, 0) and _only_feeds(pad, convolution)
    ):
        return
    if (inner := _padding(convolution, dims)) is None:
        return
    modes = keys.get("padding_mode", "zeros")
    pads, merged = [], []
    for first, second, mode in zip(
        given["pad"], inner, [modes] * dims if isinstance(modes, str) else modes, strict=True
    ):
        second = (0, 0) if second == "valid" else second
        if (
            any(first)
            and second != (0, 0)
            and (isinstance(second, str) or (mode, given["mode"]) != ("zeros", "constant"))
        ):
            return
        pads.append((first[0] + int(second[0]), first[1] + int(second[1])) if any(first) else second)
        merged.append(_MODES[given["mode"]] if any(first) else mode)
    if not _keeps_input(convolution, node) or safety.stays_unchanged(given["input"], node):
        yield convolution.adding({"x": given["input"]}, padding=pads, padding_mode=merged), [pad, node]


def read_pad(node: fx.Node, dims: int) -> dict[str, Any] | None:
    """The arguments of an `F.pad` that adds a fixed number of cells in space, with a pair for each of `dims` axes."""
    if node.target not in torch_internals.PADS:
        return None
    given: dict[str, Any] = {"mode": "constant", "value": None} | dict(zip(_PARAMETERS, node.args, strict=False))
    cells = (given := given | dict(node.kwargs))["pad"]
    if not isinstance(cells, list | tuple) or any(type(count) is not int or count < 0 for count in cells):
        return None
    pairs = [*zip(cells[::2], cells[1::2], strict=True), *[(0, 0)] * dims]
    return None if any(map(any, pairs[dims:])) else given | {"pad": pairs[:dims][::-1]}


def joined(convolution: Convolution, node: fx.Node) -> Iterator[tuple[Convolution, list[fx.Node]]]:
    """`cat([cache, x], 2)`, as in a causal layer that runs in chunks. The cache becomes its prefix."""
    join, tensors = convolution.tensors["x"], convolution.tensors
    if join.target not in (torch.cat, torch.concat) or not _reads_it_as_it_is(convolution):
        return
    given: dict[str, Any] = {"dim": 0} | dict(zip(("tensors", "dim"), join.args, strict=False)) | dict(join.kwargs)
    ndim, parts = value_of(tensors["weight"]).ndim, given["tensors"]
    if not _only_feeds(join, convolution):
        return
    if len(given) > 2 or given["dim"] not in (2, 2 - ndim) or not isinstance(parts, list | tuple) or len(parts) != 2:
        return
    if _keeps_input(convolution, node):  # a stream overwrites its cache, and may do so outside the graph
        return
    cache, pads = value_of(parts[0]), _padding(convolution, ndim - 2)
    first: Any = pads and ((0, 0) if pads[0] == "valid" else pads[0])
    if pads and isinstance(first, tuple) and first[0] >= 0 and cache.ndim == ndim and type(cache.shape[2]) is int:
        wider = [(first[0] + cache.shape[2], first[1]), *pads[1:]]
        yield convolution.adding({"prefix": parts[0], "x": parts[1]}, padding=wider), [join, node]


def upsampled(convolution: Convolution, node: fx.Node) -> Iterator[tuple[Convolution, list[fx.Node]]]:
    """A nearest `F.interpolate` by whole factors. Casts around it change no value, if they go to a wider type."""
    after, like = [convolution.tensors["x"]], value_of(convolution.tensors["x"])
    if not (_reads_it_as_it_is(convolution) and convolution.has_channels_second and _only_feeds(after[0], convolution)):
        return
    while _is_a_copy(after[-1], like):
        after.append(after[-1].all_input_nodes[0])
    if after[-1].target is not F.interpolate or any(len(one.users) > 1 for one in after):
        return
    given = inspect.signature(F.interpolate).bind(*after[-1].args, **after[-1].kwargs).arguments
    source, covered = given["input"], [*after[::-1], node]
    while _is_a_copy(source, value_of(source.all_input_nodes[0]) if source.all_input_nodes else like) and all(
        user in covered for user in source.users
    ):
        source, covered = source.all_input_nodes[0], [source, *covered]
    factors = _factors(given, value_of(source).shape[2:], like.shape[2:])
    if given.get("mode", "nearest") not in ("nearest", "nearest-exact") or not factors:
        note(covered[:-1], f"it does not repeat each cell a whole number of times, up to {_MOST_FACTOR}")
    elif not _keeps_input(convolution, node) or safety.can_be_kept(source, covered):
        yield convolution.adding({"x": source}, upsample=factors), covered


def cropped(convolution: Convolution, node: fx.Node) -> Iterator[tuple[Convolution, list[fx.Node]]]:
    """A slice of a transposed convolution's result is more padding."""
    crop, dims = next(iter(node.users), node), value_of(convolution.tensors["weight"]).ndim - 2
    if convolution.op != "conv_transpose" or len(node.users) != 1 or crop.target is not operator.getitem:
        return
    if convolution.number == -1 or not all(map(_is_blind_to_gaps, crop.users)):
        return
    pads, sizes = _padding(convolution, dims), value_of(node).shape
    index: list[Any] = list(crop.args[1]) if isinstance(crop.args[1], tuple) else [crop.args[1]]
    at = index.index(...) if ... in index else len(index)
    index[at : at + 1] = [slice(None)] * (len(sizes) - len(index) + (... in index))
    cuts = [_cut(one, size) for one, size in zip(index, sizes, strict=False)]
    has_more = convolution.keys.get("output_size") is not None or convolution.keys.get("epilogue") is not None
    if len(index) != len(sizes) or None in cuts or set(cuts[:-dims]) != {(0, 0)} or has_more:
        return
    if pads and all(isinstance(pad, tuple) for pad in pads):
        wider = [tuple(map(operator.add, pad, cut or ())) for pad, cut in zip(pads, cuts[-dims:], strict=True)]
        yield convolution.adding({}, padding=wider), [node, crop]


def _is_blind_to_gaps(user: fx.Node) -> bool:
    """Others, such as `contiguous`, copy a slice but would give a dense tensor back as it is."""
    is_new = user.target in (graph_node.run, torch.cat, *torch_internals.PADS) or name_of(user).endswith("_norm")
    is_arithmetic = isinstance(operators.part_of(user), tuple)
    if is_arithmetic and any(safety.share_memory(value_of(user), value_of(one)) for one in user.all_input_nodes):
        return all(map(_is_blind_to_gaps, user.users))
    return is_new or is_arithmetic or user.op == "output"


def _cut(index: Any, size: Any) -> tuple[int, int] | None:
    """The cells that a slice drops at each end, if those are the same at any size."""
    if not isinstance(index, slice) or index.step not in (None, 1):
        return None
    start, stop = index.start or 0, index.stop
    if type(start) is not int or type(stop) not in (int, type(None)):
        return None
    if type(size) is int:
        start, stop, _ = index.indices(size)
        return start, size - stop
    return (start, -(stop or 0)) if start >= 0 and (stop is None or stop < 0) else None


def _factors(given: dict[str, Any], before: Sequence[Any], after: Sequence[Any]) -> list[int] | None:
    factors = given.get("scale_factor")
    if factors is None and all(type(size) is int for size in (*before, *after)):
        factors = [large / small for small, large in zip(before, after, strict=True)]
    listed = list(factors) if isinstance(factors, list | tuple) else [factors] * len(before)
    is_whole = all(type(one) in (int, float) and one in range(1, _MOST_FACTOR + 1) for one in listed)
    return [int(one or 1) for one in listed] if is_whole else None


def _is_a_copy(node: fx.Node, like: Any) -> bool:
    return isinstance(operators.part_of(node), fx.Node) and operators.is_computed_in(node, like)


def _reads_it_as_it_is(convolution: Convolution) -> bool:
    """Whether the window slides over x itself, whose spatial axes come last."""
    keys, is_plain = convolution.keys, convolution.op == "conv" and convolution.number != -1
    return is_plain and convolution.tensors.get("prefix") is None and not ({"prologue", "upsample"} & keys.keys())


def _keeps_input(convolution: Convolution, node: fx.Node) -> bool:
    """For the weight's gradient. It would then keep the tensor itself, where PyTorch kept a copy."""
    return bool(value_of(node).requires_grad and value_of(convolution.tensors["weight"]).requires_grad)


def _only_feeds(node: fx.Node, convolution: Convolution) -> bool:
    """Whether it is that one's input, and nothing else."""
    return len(node.users) == 1 and list(convolution.tensors.values()).count(node) == 1


def _padding(convolution: Convolution, dims: int) -> tuple[padding.Padding, ...] | None:
    try:
        return padding.read(values.repeated(convolution.keys.get("padding", 0), dims), dims)
    except SpecError:
        return None
