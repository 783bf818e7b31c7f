"""The start of a convolution's backward pass: the gradient through the epilogue, to the sum and to the operands."""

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

Arriving = tuple[Tensor | None, Tensor | None]  # the gradients of the result, and of the saved value


def run(
    call: Call, epilogue: Epilogue, arriving: Arriving, kept: Tensors, wanted: dict[str, torch.dtype], fused: bool
) -> Tensors:
    """The `wanted` gradients: `SUM`'s, and some operands'. `kept` is what the derivative reads."""
    if fused and arriving[0] is not None:
        return _by_kernel(call, epilogue, arriving[0], kept, wanted)
    return _on_torch(epilogue, arriving, kept, wanted)


def _by_kernel(call: Call, epilogue: Epilogue, grad: Tensor, kept: Tensors, wanted: dict[str, torch.dtype]) -> Tensors:
    """In one reading."""
    if epilogue.only_adds and "bias" not in wanted:
        return dict.fromkeys(wanted, grad)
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
        # The plan serves other counts of a sparse tensor's rows, so a whole gradient takes its shape from `grad`.
        shapes = {view: view.shape if view.buffer.startswith("total") else None for view in results.values()}
        new = {view.buffer: (shape, usual_strides(view), TORCH_DTYPES[view.dtype]) for view, shape in shapes.items()}
        new.pop(GRAD, None)
        call.memo[key] = known = (
            Launcher(plan, call.package),
            new,
            {name: view.buffer for name, view in results.items()},
        )
    launcher, new, buffers = known
    for buffer, (shape, strides, dtype) in new.items():
        tensors[buffer] = grad.new_empty_strided(shape or grad.shape, strides, dtype=dtype)
    if new:
        with call.kernel_device.guard():
            launcher(tensors)
    return {name: tensors[buffer] for name, buffer in buffers.items()}


def _on_torch(epilogue: Epilogue, arriving: Arriving, kept: Tensors, wanted: dict[str, torch.dtype]) -> Tensors:
    """On PyTorch's operators, which can be differentiated again."""
    cells: Tensors = {}
    for grad, terms in zip(arriving, (epilogue.derivative.gradients, epilogue.derivative.of_saved), strict=True):
        if grad is not None:
            needed = {name: terms[name] for name in wanted if name in terms}
            for name, share in pointwise.back(epilogue, needed, grad, kept).items():
                cells[name] = cells[name] + share if name in cells else share
    for name in cells.keys() - {SUM}:
        if (one := epilogue.operand(name)).is_summed:
            axes = [0] * one.per_channel + list(range(2, cells[name].ndim))
            cells[name] = cells[name].sum(axes, keepdim=not one.per_channel)
    return cells | {SUM: cells[SUM].to(wanted[SUM])}
