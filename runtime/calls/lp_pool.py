"""An Lp pool: a sum of powers where those fit their type or float64, and else of powers that each window scales.

Windows that overlap need different scales for one cell, so only the first can run on a pool's kernels.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from convgen.runtime import tracing
from convgen.runtime.base.tensors import is_known, widened
from convgen.runtime.call import Call, Job
from convgen.runtime.passes import dispatch, routing
from convgen.runtime.torch_backend import norms

# Of a type's range of exponents, the part that a power or its derivatives may use. Sums need the rest.
_ROOM = 0.9


def run(
    call: Call, job: Job | None, x: Tensor, summed: Callable[[Tensor], Tensor], scaled: Callable[[Tensor], Tensor]
) -> Tensor:
    """`summed` adds up each window. `scaled` gives the whole result, by `torch_backend.norms`."""
    power, wide = call.spec.p, widened(x)

    def plain(cells: Tensor) -> Tensor:
        return norms.root(summed(cells if power == 1 else norms.raised(cells, power)), power)

    if power == 1 or (is_known(x.shape) and 0 in x.shape):
        result = plain(wide)
    elif routing.can_launch([x]) and not x.is_meta and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        for convert in (widened, norms.precise):
            if _powers_fit(cells := convert(wide), power):
                return plain(cells).to(x.dtype)
        result = scaled(wide)
        if job is not None and tracing.active:
            dispatch.record_on_torch(call, {"x": x}, result, f"x ** {power:g} would leave the range of {cells.dtype}")
    elif job is None or (job.backend == "auto" and not tracing.active):
        result = scaled(wide)
    else:  # the kernels were asked for, and no branch can depend on these values
        fits = _powers_fit(wide, power)
        result = torch.where(fits, plain(wide.where(fits, 1)), scaled(wide))
    return result.to(x.dtype)


def _powers_fit(x: Tensor, power: float) -> Tensor:
    """And their first two derivatives. NaN and infinity do not: their slope would spoil a gradient of zero."""
    sizes = x.detach().abs()
    bound: float = torch.finfo(x.dtype).max ** (_ROOM / max(abs(2 * power - 1), abs(power - 2)))
    least, most = sizes.masked_fill(sizes == 0, 1).aminmax()
    return (least >= 1 / bound) & (most <= bound)
