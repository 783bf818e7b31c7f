"""Between PyTorch's tensors and the planner's views."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from convgen.codegen.errors import SpecError
from convgen.codegen.planning.view import ITEMSIZES, VECTOR_BYTES, View, dense_strides, is_channels_last
from convgen.codegen.specs.epilogue import OPERANDS
from convgen.runtime.base import torch_internals

Tensors = dict[str, torch.Tensor]

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEMSIZES}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def is_known(sizes: Iterable[int]) -> bool:
    """Whether none is symbolic. A branch on one that is would make `torch.compile` compile again for other sizes."""
    return all(isinstance(size, int) for size in sizes)


def remainder(cells: torch.Tensor, size: int) -> torch.Tensor:
    """ONNX's exporter cannot take one by a symbolic size."""
    return cells % size if is_known([size]) else cells - cells // size * size


def have_memory(tensors: Iterable[torch.Tensor]) -> bool:
    """Unlike fake tensors, those that wrap others, and those of `torch.func`."""
    try:
        for tensor in tensors:
            if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                return False
            tensor.data_ptr()
    except RuntimeError:
        return False
    return True


def may_need_grad(tensor: torch.Tensor) -> bool:
    """Under `torch.func`, a tensor does not show what the outer levels need."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or torch_internals.is_transforming()


def readable(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """With its values in its memory, where a kernel expects them."""
    if torch_internals.is_zero_tensor(tensor):
        return torch.zeros_like(tensor)
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise SpecError(f"{name}'s memory has been freed, as by sharding or offloading. Restore it before the call.")
    return tensor.resolve_neg()


def autocast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As autocast does for PyTorch's convolutions."""
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def under_autocast(given: Tensors) -> Tensors:
    """A convolution's tensors. A pool's stay as they are."""
    kind = given["x"].device.type if isinstance(given["x"], torch.Tensor) else None
    if "weight" not in given or kind not in ("cuda", "cpu") or not torch.is_autocast_enabled(kind):
        return given
    if any(isinstance(one, torch.Tensor) and one.itemsize == 1 for one in (given["x"], given["weight"])):
        return given
    dtype = torch.get_autocast_dtype(kind)
    if isinstance(state := given.get("state"), torch.Tensor):  # it changes in place, so it keeps its type and sets x's
        dtype = state.dtype
    cast = (name for name, one in given.items() if isinstance(one, torch.Tensor) and not name.startswith(OPERANDS))
    return given | {name: autocast(given[name], dtype) for name in cast}


def without_autocast(place: torch.device) -> AbstractContextManager[Any]:
    """Only where it is on, since a tracer records the block, and its graph may later run under autocast."""
    is_on = place.type in ("cpu", "cuda") and torch.is_autocast_enabled(place.type)
    return torch.autocast(place.type, enabled=False) if is_on else nullcontext()


def view_of(buffer: str, tensor: torch.Tensor) -> View:
    return View.of(buffer, tensor.shape, tensor.stride(), DTYPE_NAMES[tensor.dtype], is_aligned(tensor))


def is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % VECTOR_BYTES == 0


def widened(tensor: torch.Tensor, least: torch.dtype = torch.float32) -> torch.Tensor:
    """In the type of its sums. An export would record `torch.promote_types`, which Dynamo then cannot trace."""
    return tensor if tensor.dtype == torch.float64 or tensor.is_complex() else tensor.to(least)


def in_layout(tensor: torch.Tensor, channels_last: bool) -> torch.Tensor:
    """Dense in that layout, at any rank, and copied only if it is not."""
    if not channels_last:
        return tensor.contiguous()
    if tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor
    moved = tensor.movedim(1, -1)
    return tensor if moved.is_contiguous() else moved.contiguous().movedim(-1, 1)


def joined_along(parts: list[torch.Tensor], axis: int, channels_last: bool) -> torch.Tensor:
    """A copy in that layout, at any rank. Of parts that lie differently, `torch.cat` would give channels first."""
    if not channels_last:
        return torch.cat(parts, axis).contiguous()
    return torch.cat([part.movedim(1, -1) for part in parts], axis - 1).contiguous().movedim(-1, 1)


def allocate(view: View, device: torch.device) -> torch.Tensor:
    """Uninitialised memory that lies as `view` says, misaligned if it is."""
    offset = 0 if view.aligned else 1
    memory = torch.empty(view.span + offset, dtype=TORCH_DTYPES[view.dtype], device=device)
    return memory.as_strided(view.shape, usual_strides(view), offset)


def usual_strides(view: View) -> list[int]:
    """With PyTorch's usual ones on axes of one cell."""
    usual = dense_strides(view.shape, len(view.shape) > 1 and is_channels_last(view.shape, view.strides))
    return [own if size > 1 else other for size, own, other in zip(view.shape, view.strides, usual, strict=True)]


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """Everything from its first element to its last, gaps included."""
    return tensor.as_strided((View("", tuple(tensor.shape), tensor.stride(), "").span,), (1,))
