"""Holds kernels in Triton's interpreter, which checks nothing by itself, to the rules of memory safety.

Each buffer gets an address range of its own, far from all others, so an access cannot stray into a neighbour unseen.
On meta tensors only addresses are followed, for the first and last programs, and nothing is allocated.
"""

import dataclasses
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy
import torch

from convgen.codegen.planning.plan import SCRATCH, Plan
from convgen.runtime.base.tensors import allocate
from convgen.runtime.gpu import kernels, launcher

RANGE_BITS = 48
ENDS = 2  # programs at each end of a grid, on meta tensors
# Lists that are as long as a count says, a table that was filled before, and what a batch norm updates.
IN_PART = {"neighbours", "taps", "mirrored", "pairs", "reversed", "running_mean", "running_variance", "batches"}
IN_PART |= {"state"}  # of a decoding step


class Fault(Exception):
    pass


class Buffer:
    """What a kernel gets in the place of a tensor."""

    def __init__(self, name, tensor, number):
        self.name, self.tensor, self.dtype, self.number = name, tensor, tensor.dtype, number
        self.span = 1 + sum(step * (size - 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        self.own = self.writers = None
        if not tensor.is_meta:
            self.own = numpy.zeros(self.span, bool)
            numpy.lib.stride_tricks.as_strided(self.own, tensor.shape, tensor.stride())[...] = True
            self.writers = numpy.full(self.span, -1)  # in this launch

    def data_ptr(self):
        return (self.number << RANGE_BITS) + self.tensor.data_ptr() % 16

    def elements(self, addresses, verb):
        elements, rest = numpy.divmod(addresses - self.data_ptr(), self.dtype.itemsize)
        inside = (elements >= 0) & (elements < self.span) & (rest == 0)
        if not inside.all() or (self.own is not None and not self.own[elements].all()):
            raise Fault(f"{verb} outside {self.name}, at elements from {elements.min()} to {elements.max()}")
        return elements


class Checker:
    def __init__(self):
        self.templates = set()
        self.reached = {}  # each buffer's lowest and highest element, read or written
        self.loaded = {}  # what a meta buffer gives in the place of zeros
        self._buffers, self._missing, self._writable, self._program = [], {}, set(), 0

    def run_plan(self, real, runner, tensors):
        results = {view.buffer for launch in runner.plan.launches for view in launch.writes} - IN_PART
        self._missing, self.reached = dict.fromkeys(results), {}
        real(runner, tensors)
        for name in results:
            missing = self._missing[name]
            if missing is not None and not name.startswith(SCRATCH) and missing.any():
                raise Fault(f"{missing.sum()} elements of {name} were never written, the first at {missing.argmax()}")

    def launch(self, real, bound, values, programs=None):
        names = dict(bound._pointers) | {index: boxes.view.buffer for index, boxes in bound._boxes}
        buffers, values = {}, list(values)
        for index, name in names.items():
            tensor = getattr(values[index], "base", values[index])
            buffer = buffers[name] = buffers.get(name) or Buffer(name, tensor, len(buffers) + 1)
            values[index] = buffer if tensor is values[index] else dataclasses.replace(values[index], base=buffer)
            if name in self._missing and self._missing[name] is None and buffer.own is not None:
                self._missing[name] = buffer.own.copy()
        self._buffers, self._writable = list(buffers.values()), {view.buffer for view in bound.launch.writes}
        self.templates.add(bound.launch.kernel.template)
        self._programs = range(programs or bound.launch.programs)
        if any(buffer.tensor.is_meta for buffer in self._buffers):
            self._programs = sorted({*self._programs[:ENDS], *self._programs[-ENDS:]})
        function = kernels.load(bound.launch.kernel).function
        with (
            mock.patch.object(bound, "_function", function),
            mock.patch.dict(function.rewrite().__globals__, range=typed_range),
        ):
            try:
                real(bound, values, len(self._programs))
            except Exception as error:
                cause = error.__cause__
                while cause is not None and not isinstance(cause, Fault):
                    cause = cause.__cause__
                if cause is None:
                    raise
                raise Fault(f"{bound.launch.kernel.name}, program {self._program}: {cause}") from None

    def start_program(self, builder, index, _y, _z):
        self._program = self._programs[index]
        builder.grid_idx = (self._program, 0, 0)

    def load(self, real, builder, pointers, mask, *others, **keys):
        pointers, mask, parts = self._resolve(pointers, mask, "a load")
        for buffer, elements in parts:
            if (missing := self._missing.get(buffer.name)) is not None and missing[elements].any():
                raise Fault(f"a load of {buffer.name} at {elements[missing[elements]][0]}, which nothing has written")
        value = real(builder, pointers, mask, *others, **keys)
        if parts and parts[0][0].name in self.loaded:
            value.data[...] = self.loaded[parts[0][0].name]
        return value

    def store(self, real, builder, pointers, value, mask, *others, **keys):
        pointers, mask, parts = self._resolve(pointers, mask, "a store")
        for buffer, elements in parts:
            if buffer.name not in self._writable:
                raise Fault(f"a store into {buffer.name}, which the launch may only read")
            if buffer.writers is not None:
                earlier = buffer.writers[elements]
                if (rivals := earlier[(earlier >= 0) & (earlier != self._program)]).size:
                    raise Fault(f"a store into {buffer.name} where program {rivals[0]} has stored")
                buffer.writers[elements] = self._program
                if buffer.name not in IN_PART:
                    self._missing[buffer.name][elements] = False
        return real(builder, pointers, value, mask, *others, **keys)

    def _resolve(self, pointers, mask, verb):
        """The true pointers and mask, and the elements of each buffer that they touch."""
        addresses = pointers.data.view(numpy.int64)
        active = numpy.broadcast_to(numpy.asarray(mask.data), addresses.shape).astype(bool)
        touched = addresses[active]
        numbers = (touched + (1 << RANGE_BITS - 1)) >> RANGE_BITS
        true, parts = addresses.copy(), []
        for buffer in self._buffers if touched.size else ():
            if (own := numbers == buffer.number).any():
                parts.append((buffer, elements := buffer.elements(touched[own], verb)))
                lowest, highest = self.reached.get(buffer.name, (buffer.span, -1))
                self.reached[buffer.name] = (min(lowest, elements.min()), max(highest, elements.max()))
                touched = numpy.where(own, touched + (buffer.tensor.data_ptr() - buffer.data_ptr()), touched)
        if sum(elements.size for _, elements in parts) != touched.size:
            raise Fault(f"{verb} outside every buffer")
        true[active] = touched
        if any(buffer.tensor.is_meta for buffer, _ in parts):
            active = numpy.zeros_like(active)
        return type(pointers)(true.view(numpy.uint64), pointers.dtype), SimpleNamespace(data=active), parts


def typed_range(*bounds):
    """The compiler gives a loop's counter the type of its widest bound. The interpreter leaves it a Python number."""
    import triton.language as tl

    is_wide = any(getattr(bound, "dtype", None) == tl.int64 for bound in bounds)
    return (tl.full((), value, tl.int64) for value in range(*bounds)) if is_wide else range(*bounds)


@contextmanager
def checking():
    """Inside, every plan that runs is checked."""
    from triton.runtime import interpreter

    checker, builder, executor = Checker(), interpreter.InterpreterBuilder, interpreter.GridExecutor

    def around(owner, name, method):
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *given, **keys: method(real, *given, **keys))

    def as_compiled(real, argument):
        value = real(argument)
        if type(argument) is int and 2**31 <= argument < 2**32:  # the compiler takes it as int64
            value.handle.data = value.handle.data.astype(numpy.int64)
        return value

    with ExitStack() as stack:
        for patch in (
            around(launcher.Launcher, "__call__", checker.run_plan),
            around(launcher._Bound, "through_triton", checker.launch),
            around(builder, "create_masked_load", checker.load),
            around(builder, "create_masked_store", checker.store),
            around(interpreter, "_implicit_cvt", as_compiled),
            mock.patch.object(builder, "set_grid_idx", lambda *given: checker.start_program(*given)),
            mock.patch.object(executor, "_init_args_hst", lambda _, arguments, keys: (arguments, keys)),
            mock.patch.object(executor, "_restore_args_dev", lambda *_: None),
        ):
            stack.enter_context(patch)
        yield checker


def run_on_meta(launch):
    """Returns the span of each buffer that its kernel takes."""
    taken = {name: launch.arguments[name] for name in kernels.load(launch.kernel).parameters}
    launch = dataclasses.replace(launch, arguments=taken)
    views = {view.buffer: view for view in sorted(launch.views(), key=lambda view: view.span)}
    launcher.Launcher(Plan("alone", (launch,)))(
        {name: allocate(view, torch.device("meta")) for name, view in views.items()}
    )
    return {name: view.span for name, view in views.items()}
