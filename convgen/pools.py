"""The pools, of any rank.

They share `x`, `padding`, `dilation` and `channel_axis` with `conv`. `kernel_size` and `stride` are one number for all
spatial axes, or one for each; `stride` defaults to `kernel_size`. `ceil_mode` adds a last window that hangs over the
end, if cells remain and it starts inside the input or the padding before it.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from convgen.calling import call
from convgen.convolutions import Padding, PerAxis


def max_pool(
    x: Tensor,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channel_axis: int = 1,
    return_indices: bool = False,
) -> Any:
    """The largest cell of each window. Padding never wins; among cells, the last NaN or else the first of equals does.

    With `return_indices`, also each winner's int64 index, flat over the spatial axes. A window with no real cell
    gives -inf and the index -1.
    """
    window = _window(kernel_size, stride, padding, dilation, ceil_mode)
    return call("max_pool", {"x": x}, channel_axis, window | {"return_indices": return_indices})


def min_pool(
    x: Tensor,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channel_axis: int = 1,
    return_indices: bool = False,
) -> Any:
    """As `max_pool`, for the smallest cell."""
    window = _window(kernel_size, stride, padding, dilation, ceil_mode)
    return call("min_pool", {"x": x}, channel_axis, window | {"return_indices": return_indices})


def avg_pool(
    x: Tensor,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channel_axis: int = 1,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window. Padding counts under `count_include_pad`; ceil mode's overhang never does."""
    window = _window(kernel_size, stride, padding, dilation, ceil_mode)
    divisor: dict[str, Any] = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    result: Tensor = call("avg_pool", {"x": x}, channel_axis, window | divisor)
    return result


def sum_pool(
    x: Tensor,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channel_axis: int = 1,
) -> Tensor:
    """The sum of each window."""
    result: Tensor = call(
        "sum_pool", {"x": x}, channel_axis, _window(kernel_size, stride, padding, dilation, ceil_mode)
    )
    return result


def lp_pool(
    x: Tensor,
    kernel_size: PerAxis,
    *,
    p: float = 2,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channel_axis: int = 1,
) -> Tensor:
    """`(mean(x ** p) * taps) ** (1 / p)`, as in PyTorch. A window of zeros has zero gradient."""
    window = _window(kernel_size, stride, padding, dilation, ceil_mode)
    result: Tensor = call("lp_pool", {"x": x}, channel_axis, window | {"p": p})
    return result


def adaptive_avg_pool(x: Tensor, output_size: int | Sequence[int | None], *, channel_axis: int = 1) -> Tensor:
    """The mean over windows that divide each axis into `output_size` parts. None keeps an axis as it is."""
    result: Tensor = call("adaptive_avg_pool", {"x": x}, channel_axis, {"output_size": output_size})
    return result


def adaptive_max_pool(
    x: Tensor, output_size: int | Sequence[int | None], *, channel_axis: int = 1, return_indices: bool = False
) -> Any:
    """As `max_pool`, over the windows of `adaptive_avg_pool`."""
    return call(
        "adaptive_max_pool", {"x": x}, channel_axis, {"output_size": output_size, "return_indices": return_indices}
    )


def max_unpool(x: Tensor, indices: Tensor, output_size: PerAxis, *, channel_axis: int = 1) -> Tensor:
    """Zeros of the spatial sizes `output_size`, with each element of `x` at its flat index. -1 is skipped.

    Of elements with one index, the last stays, and it alone gets a gradient.
    """
    result: Tensor = call("max_unpool", {"x": x, "indices": indices}, channel_axis, {"output_size": output_size})
    return result


def _window(kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any) -> dict[str, Any]:
    return {
        "kernel_size": kernel_size,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": ceil_mode,
    }
