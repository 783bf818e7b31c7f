"""Convolution and pooling straight from their definitions, in float64, to check generated kernels against.

It shares no code with them, not even the padding rules, and calls none of PyTorch's convolutions or pools.
"""

import ast
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

_SIGNS = {"Mult": "mul", "LtE": "le", "GtE": "ge", "NotEq": "ne"}
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "relu": lambda z: z.clamp(min=0),
    "relu6": lambda z: z.clamp(0, 6),
    "leaky_relu": lambda z, slope=0.01: torch.where(z > 0, z, z * slope),
    "elu": lambda z, alpha=1.0: torch.where(z > 0, z, alpha * z.clamp(max=0).expm1()),
    "gelu": lambda z: z * torch.special.ndtr(z),
    "gelu_tanh": lambda z: z / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (z + 0.044715 * z**3))),
    "silu": lambda z: z * z.sigmoid(),
    "hardswish": lambda z: z * (z + 3).clamp(0, 6) / 6,
    "where": lambda test, first, second: torch.where(test != 0, first, second) + 0 * test,
}


def evaluate(
    op: str,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: Any = None,
    prologue: str = "x",
    epilogue: str = "y",
    operands: Mapping[str, Tensor] = {},
    upsample: Any = 1,
    moments: str | None = None,
    **options: Any,
) -> Any:
    """`op` with the public function's arguments, channels first. PyTorch's autograd gives its gradients."""
    if weight is None:
        return _unpool(x.double(), **options) if op == "max_unpool" else _pool(op, x.double(), **options)
    convolve: Callable[..., Tensor] = _conv if op == "conv" else _conv_transpose
    x = compute(prologue, x.double(), operands)
    for axis, factor in enumerate(_each(upsample, x.ndim - 2), start=2):
        x = x.index_select(axis, torch.arange(x.shape[axis] * factor, device=x.device) // factor) if factor > 1 else x
    total = convolve(x, weight.double(), **options)
    if bias is not None:
        total = total + bias.double().reshape(-1, *[1] * (x.ndim - 2))
    if residual is not None:
        total = total + residual.double()
    total = compute(epilogue, total, operands)
    result = total if activation is None else activate(activation, total)
    return (result, *moments_of(result, moments)) if moments else result


def moments_of(y: Tensor, kind: str, samples: Tensor | None = None, count: int = 0) -> tuple[Tensor, Tensor]:
    """For a sparse tensor's rows, `samples` says to which of `count` each belongs."""
    if samples is not None and kind == "instance":
        each = [moments_of(y[samples == sample], "batch") for sample in range(count)]
        return torch.stack([one[0] for one in each]), torch.stack([one[1] for one in each])
    cells = y.flatten(2) if kind == "instance" else y.transpose(0, 1).flatten(1)
    mean = cells.sum(-1) / max(cells.shape[-1], 1)
    return mean, ((cells - mean[..., None]) ** 2).sum(-1) / max(cells.shape[-1], 1)


def rounded(y: Tensor, dtype: str) -> Tensor:
    """The nearest values that an 8-bit type has, in float64. Of two, the one with the even code."""
    codes = torch.arange(256, device=y.device).to(torch.uint8)
    held = codes.view(getattr(torch, dtype)).double()
    held = torch.cat([held[0::2], held[1::2]])
    held = held[held.isfinite()]
    nearest = (y.double().clamp(held.min(), held.max())[..., None] - held).abs().argmin(-1)
    return torch.where(y.isnan(), math.nan if dtype.startswith("float") else 0.0, held[nearest])


def activate(activation: Any, z: Tensor) -> Tensor:
    name, *number = [activation] if isinstance(activation, str) else activation
    return _function(name)(z, *number)


def compute(expression: str, y: Tensor, operands: Mapping[str, Tensor]) -> Tensor:
    """A prologue or an epilogue that a spec has checked."""

    def value(node: Any) -> Any:
        match node:
            case ast.Constant(number):
                return y.new_tensor(number)
            case ast.Name(name):
                return y if name in ("x", "y") else operands[name].double()
            case ast.UnaryOp(sign, operand):
                return -value(operand) if isinstance(sign, ast.USub) else value(operand)
            case ast.BinOp(left, sign, right):
                return _signed(sign)(value(left), value(right))
            case ast.Compare(left, [sign], [right]):  # with a gradient of zero
                sides = value(left), value(right)
                return _signed(sign)(*sides).double() + 0 * (sides[0] + sides[1]).nan_to_num()
        return _function(node.func.id)(*map(value, node.args))

    result: Tensor = value(ast.parse(expression, mode="eval").body)
    return result


def _signed(sign: ast.AST) -> Any:
    return getattr(torch, _SIGNS.get(type(sign).__name__, type(sign).__name__.lower()))


def _function(name: str) -> Callable[..., Tensor]:
    """One with no definition here is PyTorch's own."""
    return _FUNCTIONS.get(name) or getattr(torch, name, None) or getattr(torch.nn.functional, name)


def _conv(
    x: Tensor,
    weight: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    padding_mode: Any = "zeros",
    flip: bool = False,
    prefix: Tensor | None = None,
) -> Tensor:
    dims, kernel = x.ndim - 2, weight.shape[2:]
    groups = x.shape[1] if groups == "depthwise" else groups
    strides, dilations = _each(stride, dims), _each(dilation, dims)
    outputs = []
    for axis, (form, mode) in enumerate(zip(_each(padding, dims), _each(padding_mode, dims), strict=True)):
        n, e = x.shape[axis + 2], (kernel[axis] - 1) * dilations[axis] + 1
        before, after = padding_of(form, n, e, strides[axis])
        if prefix is not None and axis == 0:
            x, n, before = torch.cat([prefix.double(), x], 2), n + prefix.shape[2], before - prefix.shape[2]
        x = _take(x, axis + 2, [_source(cell, n, mode) for cell in range(-before, n + after)])
        outputs.append((n + before + after - e) // strides[axis] + 1)

    total = x.new_zeros(())
    for cells, matrix in _taps(weight, strides, dilations, outputs, flip):
        window = x[cells].unflatten(1, (groups, -1))
        total = total + torch.einsum("ngi...,goi->ngo...", window, matrix.unflatten(0, (groups, -1))).flatten(1, 2)
    return total


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    output_padding: Any = 0,
    output_size: Any = None,
    flip: bool = False,
) -> Tensor:
    dims, sizes = x.ndim - 2, x.shape[2:]
    groups = x.shape[1] if groups == "depthwise" else groups
    strides, dilations = _each(stride, dims), _each(dilation, dims)
    extents = [(k - 1) * d + 1 for k, d in zip(weight.shape[2:], dilations, strict=True)]
    full = [(n - 1) * s + e for n, s, e in zip(sizes, strides, extents, strict=True)]
    total = x.new_zeros(x.shape[0], weight.shape[1] * groups, *full)
    for cells, matrix in _taps(weight, strides, dilations, sizes, flip):
        part = torch.einsum("ngi...,gio->ngo...", x.unflatten(1, (groups, -1)), matrix.unflatten(0, (groups, -1)))
        total[cells] += part.flatten(1, 2)

    for axis, form in enumerate(_each(padding, dims)):
        e, s, wanted = extents[axis], strides[axis], _each(output_size, dims)[axis]
        if form in ("same", "same_lower") and wanted is not None:
            before, after = padding_of(form, wanted, e, s)
        elif form in ("same", "same_lower", "causal"):
            half = max(e - s, 0) // 2
            before = {"same": half, "same_lower": e - s - half, "causal": 0}[form]
            after = e - s - before
        else:
            before, after = padding_of(form, sizes[axis], e, s)
        length = wanted or full[axis] - before - after + _each(output_padding, dims)[axis]
        total = _take(total, axis + 2, [_source(before + cell, full[axis], "zeros") for cell in range(length)])
    return total


def _pool(
    op: str,
    x: Tensor,
    *,
    return_indices: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    p: float = 2,
    **window: Any,
) -> Any:
    taps, flat = list(_pool_taps(x, window)), x.flatten(2)
    total = torch.zeros_like(flat[:, :, taps[0][0]])
    if "max" in op or "min" in op:
        better, index = torch.gt if "max" in op else torch.lt, torch.full_like(total, -1, dtype=torch.int64)
        best = total + (-torch.inf if "max" in op else torch.inf)
        for at, real, _ in taps:
            value = flat[:, :, at]
            wins = real & (better(value, best) | value.isnan() | (index < 0))
            best, index = torch.where(wins, value, best), torch.where(wins, at, index)
        return (best, index) if return_indices else best

    count = sum((padded if count_include_pad else real for _, real, padded in taps), start=total).clamp(min=1)
    if op == "lp_pool":
        return norm(x, p, window) * (len(taps) / count) ** (1 / p)
    for at, real, _ in taps:
        total = total + torch.where(real, flat[:, :, at], 0)
    return total if op == "sum_pool" else total / (divisor_override or count)


def norm(x: Tensor, p: float, window: dict[str, Any], present: Tensor | None = None) -> Tensor:
    """sum(x ** p) ** (1 / p) over each window's cells, or those of them that are `present`."""
    taps = list(_pool_taps(x, window))
    cells = torch.stack([x.flatten(2)[:, :, at] for at, _, _ in taps])
    counts = torch.stack(
        [real.expand_as(cells[0]) & (present is None or present.flatten(2)[:, :, at]) for at, real, _ in taps]
    )
    # In units of the cell with the largest power, so that no other power can leave float64's range.
    ranks = (p * cells.detach().abs().log()).masked_fill(~counts | ~cells.isfinite(), -torch.inf)
    top, where = ranks.max(0, keepdim=True)
    unit = torch.where(top.isfinite(), cells.detach().abs().gather(0, where), 1)
    if 0 < p < 1:  # the slope at zero is taken as zero
        counts = counts & (cells != 0)
    total = torch.where(counts, torch.where(counts, cells / unit, 1) ** p, 0).sum(0)
    return unit[0] * torch.where(total == 0, 0, torch.where(total == 0, 1, total) ** (1 / p))


def _pool_taps(x: Tensor, window: dict[str, Any]) -> Iterator[tuple[Tensor, ...]]:
    """The taps in flat order. For all windows: the flat cell, whether it is real, and whether real or padding."""
    sizes = x.shape[2:]
    axes = [_pool_axis(axis, sizes, **window) for axis in range(len(sizes))]
    for tap in itertools.product(*(range(max(map(len, windows))) for windows in axes)):
        cells = [
            [cells[t] if t < len(cells) else "beyond" for cells in windows]
            for t, windows in zip(tap, axes, strict=True)
        ]
        at, real, padded = torch.zeros(()).long(), torch.tensor(True), torch.tensor(True)
        for column, size in zip(cells, sizes, strict=True):
            at = at[..., None] * size + torch.tensor([cell if isinstance(cell, int) else 0 for cell in column])
            real = real[..., None] & torch.tensor([isinstance(cell, int) for cell in column])
            padded = padded[..., None] & torch.tensor([cell != "beyond" for cell in column])
        yield tuple(value.to(x.device) for value in (at, real, padded))


def _pool_axis(
    axis: int,
    sizes: Sequence[int],
    kernel_size: Any = None,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    output_size: Any = None,
) -> list[list[int | str]]:
    """Each window's cells on one axis: a number, "padding", or "beyond" both the input and its padding."""
    n, dims = sizes[axis], len(sizes)
    if output_size is not None:
        m = _each(output_size, dims)[axis]
        return [list(range(math.floor(Fraction(o * n, m)), math.ceil(Fraction((o + 1) * n, m)))) for o in range(m)]
    k, s, d = (_each(value, dims)[axis] for value in (kernel_size, kernel_size if stride is None else stride, dilation))
    e = (k - 1) * d + 1
    before, after = padding_of(_each(padding, dims)[axis], n, e, s)
    starts = list(range(-before, n + after - e + 1, s))
    further = starts[-1] + s if starts else -before
    if ceil_mode and further - s + e < n + after and further < min(n, n + after):
        starts.append(further)
    return [
        ["beyond" if cell >= n + after else cell if 0 <= cell < n else "padding" for cell in range(start, start + e, d)]
        for start in starts
    ]


def _unpool(x: Tensor, indices: Tensor, output_size: Any) -> Tensor:
    """Of the elements with one index, the last stays."""
    sizes = _each(output_size, x.ndim - 2)
    ordered, position = indices.flatten(2).sort(stable=True)
    is_last = torch.cat([ordered[..., 1:] != ordered[..., :-1], torch.ones_like(ordered[..., :1], dtype=torch.bool)], 2)
    sample, channel, rank = (is_last & (ordered >= 0)).nonzero(as_tuple=True)
    values = x.flatten(2)[sample, channel, position[sample, channel, rank]]
    zeros = x.new_zeros(*x.shape[:2], math.prod(sizes))
    return zeros.index_put((sample, channel, ordered[sample, channel, rank]), values).reshape(*x.shape[:2], *sizes)


def _taps(
    weight: Tensor, strides: Sequence[int], dilations: Sequence[int], counts: Sequence[int], flip: bool
) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    """For each tap, the cells that it meets on the wider side, and its matrix of weights."""
    kernel = weight.shape[2:]
    for tap in itertools.product(*map(range, kernel)):
        axes = zip(tap, strides, dilations, counts, strict=True)
        cells = (slice(t * d, t * d + (count - 1) * s + 1, s) for t, s, d, count in axes)
        entry = [k - 1 - t for k, t in zip(kernel, tap, strict=True)] if flip else tap
        yield (..., *cells), weight[(..., *entry)]


def _each(value: Any, dims: int) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] * dims


def padding_of(form: Any, n: int, e: int, s: int) -> tuple[int, int]:
    if not isinstance(form, str):
        return (form, form) if isinstance(form, int) else (form[0], form[1])
    total = max(((n + s - 1) // s - 1) * s + e - n, 0)
    return {
        "valid": (0, 0),
        "same": (total // 2, (total + 1) // 2),
        "same_lower": ((total + 1) // 2, total // 2),
        "half": (e // 2, e // 2),
        "full": (e - 1, e - 1),
        "causal": (e - 1, 0),
    }[form]


def _source(cell: int, n: int, mode: str) -> int:
    """The cell that `cell` copies, or `n` for a zero."""
    if 0 <= cell < n:
        return cell
    if cell < 0:
        return {"zeros": n, "reflect": -cell, "replicate": 0, "circular": cell + n}[mode]
    return {"zeros": n, "reflect": 2 * n - 2 - cell, "replicate": n - 1, "circular": cell - n}[mode]


def _take(tensor: Tensor, dim: int, cells: list[int]) -> Tensor:
    with_zero = torch.cat([tensor, torch.zeros_like(tensor.narrow(dim, 0, 1))], dim)
    return with_zero.index_select(dim, torch.tensor(cells, dtype=torch.int64, device=tensor.device))
