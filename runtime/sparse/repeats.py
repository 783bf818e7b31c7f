"""A sparse call that differs from an earlier one only in its sites. All of this is written for speed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.specs.geometry import RESULT_OF
from convgen.runtime import repeats as dense
from convgen.runtime.base import torch_internals
from convgen.runtime.base.tensors import Tensors
from convgen.runtime.calls.call import Pass, Results
from convgen.runtime.passes import conv, dispatch, pool, routing
from convgen.runtime.sparse import casting
from convgen.runtime.sparse.call import SparseCall
from convgen.runtime.sparse.table import Table
from convgen.runtime.sparse.tiers import Tier

_MOST_ALIKE = 16  # in one tier


class Repeat:
    """How a call ran, and all that decided that."""

    def __init__(self, call: SparseCall, one: Pass, given: Tensors, state: dense.State) -> None:
        assert isinstance(one.ready, dispatch.Ready)
        spec, tensors = call.spec, list(given.values())
        have_rows = [name != "weight" and tensor.ndim == 2 for name, tensor in given.items()]
        self._fits = torch_internals.tensors_with_rows_like(tensors, have_rows)
        self._like_result = [name for name, has in zip(given, have_rows, strict=True) if has and name != "x"]
        self._given, self._state, self._transposed = [*given], state, spec.transposed
        self.backend, self._tf32, self._with_extra, self.memo = one.backend, one.tf32, one.with_extra, call.memo
        self.casts, self.weight_strides, self.tuned_rows = call.casts, call.weight_strides, call.tuned_rows
        own = {"x": spec.input_name} | {name: operand.name for name, operand in spec.arguments.items()}
        self._names = tuple(own.get(name, name) for name in given)
        self._launcher, self._device, self._name = one.ready.launcher, call.kernel_device, one.name
        self._read = call.reading(one.name, getattr(self._launcher, "plan", None))
        self._layouts = [
            (name, len(shape) == 2, shape[-1], dtype)
            for name, shape, _, dtype in call.layouts(one.name, call.dtype, one.with_extra, one.epilogue)
        ]
        self._totals = [name for name, has_rows, *_ in self._layouts if not has_rows]
        self.is_direct = not (spec.pool or routing.needs_grad(given))

    def serves(self, found: Table, given: Tensors, backend: str, casts: bool) -> bool:
        if backend != self.backend or casts != self.casts or self._given != [*given] or not self._fits(*given.values()):
            return False
        inputs, results = (found.y_rows, found.x_rows) if self._transposed else (found.x_rows, found.y_rows)
        for name in self._like_result:
            if given[name].shape[0] != results:
                return False
        return given["x"].shape[0] == inputs and dense.state(given) == self._state

    def directly(self, found: Table, given: Tensors) -> tuple[Tensor, ...]:
        """The result, and any moments."""
        buffers = dict(zip(self._names, given.values(), strict=False))
        if self.casts:
            buffers["weight"] = casting.narrowed(given["weight"], given["x"].dtype)
        result = self._launch(found, buffers, given["x"])
        return (result, *map(buffers.__getitem__, self._totals)) if self._totals else (result,)

    def through_autograd(self, call: SparseCall, given: Tensors) -> tuple[Tensor, ...]:
        """The same for a call that autograd, or a pool's own steps, must see."""
        one = Pass(call, self.backend, self._tf32, self._name, call.spec.epilogue, self._with_extra)
        if call.spec.pool:
            one.ready = partial(self._run, one.other(one.name))  # with itself, it would hold the table in a cycle
            return pool.run(call, given, one)
        results: tuple[Tensor, ...] = conv.Convolution.apply(one, self._run, self._names, *given.values())
        return results[:1] + results[2:]

    def _run(self, one: Any, tensors: Tensors) -> Results:
        buffers = dict(one.call.with_narrow_weight(tensors))
        result = self._launch(one.call.table, buffers, tensors[self._names[0]])
        return result, buffers.get("extra"), *map(buffers.__getitem__, self._totals)

    def _launch(self, found: Table, buffers: Tensors, like: Tensor) -> Tensor:
        rows = found.x_rows if self._transposed else found.y_rows
        for name, has_rows, channels, dtype in self._layouts:
            if has_rows:
                buffers[name] = like.new_empty_strided((rows, channels), (channels, 1), dtype=dtype)
            else:
                buffers[name] = like.new_empty(channels, dtype=dtype)
        buffers |= self._read(found)
        if self._device.is_current():
            self._launcher(buffers)
        else:
            with self._device.guard():
                self._launcher(buffers)
        return buffers[RESULT_OF[self._name]]


def keep(tier: Tier, call: SparseCall, one: Pass, given: Tensors) -> None:
    """If its kernels are settled, and read those very tensors."""
    if not isinstance(one.ready, dispatch.Ready) or not all(map(_is_read_as_it_is, given.values())):
        return
    whole = call.geometry.result_shape
    if any(given[name].shape != operand.shape(whole) for name, operand in call.spec.arguments.items()):
        return
    if next(iter(given)) == "x" and (state := dense.state(given)) is not None:
        tier.repeats = (Repeat(call, one, given, state), *tier.repeats)[:_MOST_ALIKE]


def _is_read_as_it_is(tensor: Any) -> bool:
    is_dense = tensor.ndim != 2 or tensor.stride() == (tensor.shape[1], 1)
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_neg() and is_dense
