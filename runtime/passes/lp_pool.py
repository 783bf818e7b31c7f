"""An Lp pool: a sum of powers where those fit their type or float64, and else of powers that each window scales.

Windows that overlap need different scales for one cell, so only the first can run on a pool's kernels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convgen.runtime import tracing
from convgen.runtime.base.tensors import is_known, widened
from convgen.runtime.calls.call import Pass
from convgen.runtime.gpu import device
from convgen.runtime.passes import dispatch, routing
from convgen.runtime.torch_backend import norms

# Of a type's range of exponents, the part that a power or its derivatives may use. Sums need the rest.
_ROOM = 0.9


def run(call: Any, one: Pass | None, x: Tensor, summed: Callable[[Tensor], Tensor]) -> Tensor:
    """`summed` adds up each window. The call's `scaled_norm` gives the whole result, by `torch_backend.norms`."""
    power, wide = call.spec.p, widened(x)

    def plain(cells: Tensor) -> Tensor:
        return norms.root(summed(cells if power == 1 else norms.raised(cells, power)), power)

    if power == 1 or (is_known(x.shape) and 0 in x.shape):
        result: Tensor = plain(wide)
    elif routing.can_launch([x]) and not x.is_meta and not (x.is_cuda and device.device_for(x.device).capturing()):
        for convert in (widened, norms.precise):
            if _powers_fit(cells := convert(wide), power):
                return plain(cells).to(x.dtype)
        result = call.scaled_norm(wide)
        if one is not None and tracing.active:
            dispatch.record_on_torch(call, {"x": x}, result, f"x ** {power:g} would leave the range of {cells.dtype}")
    elif one is None or (one.backend == "auto" and not tracing.active):
        result = call.scaled_norm(wide)
    else:  # the kernels were asked for, and no branch can depend on these values
        fits = _powers_fit(wide, power)
        result = torch.where(fits, plain(wide.where(fits, 1)), call.scaled_norm(wide))
    return result.to(x.dtype)


def _powers_fit(x: Tensor, power: float) -> Tensor:
    """And their first two derivatives. NaN and infinity do not: their slope would spoil a gradient of zero."""
    sizes = x.detach().abs()
    bound: float = torch.finfo(x.dtype).max ** (_ROOM / max(abs(2 * power - 1), abs(power - 2)))
    least, most = sizes.masked_fill(sizes == 0, 1).aminmax()
    return (least >= 1 / bound) & (most <= bound)
