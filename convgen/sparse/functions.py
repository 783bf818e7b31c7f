"""The sparse convolutions and pools. Each takes its dense twin's arguments, and `sites`, which are those of the result:

- "window": wherever the window meets a site of the input, in sorted order.
- "input": the input's own, in its order. The shape must not change.
- A sparse tensor: that one's, in its order.
"""

import marshal
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from convgen import calling
from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs.epilogue import argument
from convgen.codegen.specs.epilogue_keys import varying
from convgen.codegen.specs.spec import Spec
from convgen.convolutions import Activation, Padding, PerAxis
from convgen.runtime.base.memo import Memo, key_of
from convgen.runtime.base.untraced import untraced
from convgen.runtime.sparse.op import Runner, SparseOp
from convgen.runtime.sparse.tensor import SparseTensor, check_sparse

Sites = str | SparseTensor

_KEYS = ("stride", "padding", "dilation", "groups", "flip", "activation", "epilogue", "moments")
_TRANSPOSED_KEYS = ("output_padding", "output_size")

_ops: Memo[object, SparseOp] = Memo(2048)


def conv(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int | str = 1,
    flip: bool = False,
    residual: SparseTensor | None = None,
    activation: Activation = None,
    epilogue: str | None = None,
    operands: Mapping[str, Tensor | SparseTensor] | None = None,
    moments: str | None = None,
    sites: Sites = "window",
) -> Any:
    """`convgen.conv` at the result's sites. Operands broadcast against its features, which are (rows, channels).

    With `moments` it returns (result, mean, variance), which are over the result's sites.
    """
    keys = (stride, padding, dilation, groups, flip, activation, epilogue, moments)
    return convolve("conv", x, weight, bias, residual, sites, keys, operands)


def conv_transpose(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    output_size: PerAxis | None = None,
    dilation: PerAxis = 1,
    groups: int | str = 1,
    flip: bool = False,
    residual: SparseTensor | None = None,
    activation: Activation = None,
    epilogue: str | None = None,
    operands: Mapping[str, Tensor | SparseTensor] | None = None,
    moments: str | None = None,
    sites: Sites = "window",
) -> Any:
    """The transpose of `conv`. `weight` is (in, out / groups, *kernel).

    A tensor given as `sites` also gives the result its shape, if that convolves back to the input's.
    """
    keys = (stride, padding, dilation, groups, flip, activation, epilogue, moments, output_padding, output_size)
    return convolve("conv_transpose", x, weight, bias, residual, sites, keys, operands)


def max_pool(
    x: SparseTensor,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    sites: Sites = "window",
) -> Any:
    """The largest of the sites in each window, or -inf. Indices are (rows, channels), flat over the spatial axes."""
    return _pool("max_pool", x, sites, kernel_size, stride, padding, dilation, ceil_mode, return_indices=return_indices)


def min_pool(
    x: SparseTensor,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    sites: Sites = "window",
) -> Any:
    """As `max_pool`, for the smallest."""
    return _pool("min_pool", x, sites, kernel_size, stride, padding, dilation, ceil_mode, return_indices=return_indices)


def avg_pool(
    x: SparseTensor,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    sites: Sites = "window",
) -> Any:
    """The mean of the sites in each window, or 0. Padding holds no site, so `count_include_pad` changes nothing."""
    divisor: dict[str, Any] = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return _pool("avg_pool", x, sites, kernel_size, stride, padding, dilation, ceil_mode, **divisor)


def sum_pool(
    x: SparseTensor,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    sites: Sites = "window",
) -> Any:
    """The sum of the sites in each window."""
    return _pool("sum_pool", x, sites, kernel_size, stride, padding, dilation, ceil_mode)


def lp_pool(
    x: SparseTensor,
    kernel_size: PerAxis,
    *,
    p: float = 2,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    sites: Sites = "window",
) -> Any:
    """`sum(x ** p) ** (1 / p)` over the sites in each window."""
    return _pool("lp_pool", x, sites, kernel_size, stride, padding, dilation, ceil_mode, p=p)


def op_for(op: str, **keys: Any) -> SparseOp:
    """The same one for equal arguments, so that its checks and choices are kept."""
    text = key_of((op, keys))
    known = None if text is None else _ops.get(text)
    return known or _ops.keep(text, SparseOp(Spec(f"sparse_{op}", **keys)))


@untraced
def convolve(
    name: str,
    x: Any,
    weight: Any,
    bias: Any,
    residual: Any,
    sites: Any,
    keys: tuple[Any, ...],
    operands: Any,
    around: Callable[[SparseOp], Runner] | None = None,
) -> Any:
    """`keys` are the values of `_KEYS`. `around` gives what runs in the place of the op's own `run`."""
    word, wanted = (sites, None) if isinstance(sites, str) else ("given", sites)
    given = {"weight": weight}
    if bias is not None:
        given["bias"] = bias
    if residual is not None:
        given["residual"] = residual
    try:
        # The arguments cannot be their own key: 1 == 1.0 == True.
        brief: Any = (name, word, marshal.dumps(keys, 2), weight.shape, x.sites.dims, *given)
    except (AttributeError, RuntimeError, TypeError, ValueError):  # no tensor, or an object among the keys
        brief = None
    op = _ops.get(brief) if brief and operands is None else None
    if op is None:
        op = _convolution(name, x, given, word, dict(zip(_KEYS + _TRANSPOSED_KEYS, keys, strict=False)), operands)
        if brief and operands is None and repr(marshal.loads(brief[2])) == repr(keys):  # NumPy's come back as bytes
            _ops.keep(brief, op)
    return op.apply(x, given, wanted, around and around(op))


def _convolution(name: str, x: Any, given: dict[str, Any], word: str, keys: dict[str, Any], own: Any) -> SparseOp:
    """`given` gains the operands that are the caller's `own`."""
    dims, weight = _dims(name, x), given["weight"]
    if not isinstance(weight, Tensor) or weight.ndim != dims + 2 or 0 in weight.shape:
        found = f"has shape {tuple(weight.shape)}" if isinstance(weight, Tensor) else f"is a {type(weight).__name__}"
        raise SpecError(
            f"sparse_{name}: weight {found}, but x has {dims} spatial axes. Give it {dims + 2} non-empty axes."
        )
    fused = {key: keys.pop(key) for key in ("epilogue", "moments")}
    keys |= {"kernel_size": tuple(weight.shape[2:]), "bias": "bias" in given, "residual": "residual" in given}
    if any(one is not None for one in (own, *fused.values())):
        calling.add_fused(f"sparse_{name}", given, keys, own, **fused)
        operands = (given[argument(one)] for one in keys["operands"])
        shapes = (getattr(one.features if isinstance(one, SparseTensor) else one, "shape", ()) for one in operands)
        keys["operands"] = {one: varying(shape, 0) for one, shape in zip(keys["operands"], shapes, strict=True)}
    return op_for(name, dims=dims, sites=word, **keys)


@untraced
def _pool(op: str, x: Any, sites: Any, *window: Any, **keys: Any) -> Any:
    keys |= zip(("kernel_size", "stride", "padding", "dilation", "ceil_mode"), window, strict=True)
    word, wanted = (sites, None) if isinstance(sites, str) else ("given", sites)
    return op_for(op, dims=_dims(op, x), sites=word, **keys).apply(x, {}, wanted)


def _dims(op: str, x: Any) -> int:
    with blame(f"sparse_{op}"):
        return check_sparse(x).sites.dims
