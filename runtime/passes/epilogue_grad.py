"""The start of a convolution's backward pass: the gradient through the epilogue, to the sum and to the operands."""

from collections.abc import Collection

import torch
from torch import Tensor

from convgen.codegen.schedules.helpers import epilogue_grad
from convgen.codegen.specs.epilogue import SAVED, SUM, Epilogue
from convgen.codegen.specs.pointwise import GRAD
from convgen.runtime.base.tensors import (
    DTYPE_NAMES,
    TORCH_DTYPES,
    Tensors,
    in_layout,
    is_aligned,
    usual_strides,
    view_of,
)
from convgen.runtime.calls.call import Call
from convgen.runtime.torch_backend import pointwise


def by_kernel(call: Call, epilogue: Epilogue, grad: Tensor, kept: Tensors, wanted: dict[str, torch.dtype]) -> Tensors:
    """The gradients of `SUM` and of the `wanted` operands, in one reading. `kept` is what the derivative reads."""
    if epilogue.only_adds and not any(epilogue.operand(name).per_channel for name in wanted):
        return dict.fromkeys((SUM, *wanted), grad)
    if (saved := kept.get(SAVED)) is not None:  # results lie like it, and a hook may have given it any strides
        kept = kept | {SAVED: in_layout(saved, not saved.is_contiguous())}
    tensors = call.readable({GRAD: grad} | kept)
    key = (
        epilogue,
        *wanted.items(),
        *[(tensor.stride(), tensor.dtype, is_aligned(tensor)) for tensor in tensors.values()],
    )
    if (known := call.memo.get(key)) is None:
        from convgen.runtime.gpu.launcher import Launcher

        given = {name: view_of(name, tensor) for name, tensor in tensors.items()}
        results = epilogue_grad.results(epilogue, given, {name: DTYPE_NAMES[dtype] for name, dtype in wanted.items()})
        plan = epilogue_grad.plan_for(epilogue, given, results, call.kernel_device.target)
        new = {view.buffer: (usual_strides(view), TORCH_DTYPES[view.dtype]) for view in results.values()}
        new.pop(GRAD, None)
        call.memo[key] = known = (
            Launcher(plan, call.package),
            new,
            {name: view.buffer for name, view in results.items()},
        )
    launcher, new, buffers = known
    for buffer, (strides, dtype) in new.items():
        tensors[buffer] = grad.new_empty_strided(grad.shape if strides[1:] else grad.shape[1:2], strides, dtype=dtype)
    if new:
        with call.kernel_device.guard():
            launcher(tensors)
    return {name: tensors[buffer] for name, buffer in buffers.items()}


def on_torch(
    epilogue: Epilogue, grad: Tensor | None, extra_grad: Tensor | None, kept: Tensors, wanted: Collection[str]
) -> Tensors:
    """The same on PyTorch's operators, which can be differentiated again. Then the saved value has a gradient too."""
    cells: Tensors = {}
    for arriving, terms in ((grad, epilogue.derivative.gradients), (extra_grad, epilogue.derivative.of_saved)):
        if arriving is not None:
            dtype, needed = arriving.dtype, {name: terms[name] for name in (SUM, *wanted) if name in terms}
            for name, share in pointwise.back(epilogue, needed, arriving, kept).items():
                cells[name] = cells[name] + share if name in cells else share
    for name in cells.keys() - {SUM}:
        if epilogue.operand(name).per_channel:
            cells[name] = cells[name].sum([0, *range(2, cells[name].ndim)])
    return cells | {SUM: cells[SUM].to(dtype)}
