"""Runs a plan. Calls, the tuner and `convgen compile` all launch through here."""

import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy
import triton.language as tl

from convgen.codegen.planning.plan import Boxes, Given, Launch, Plan, RowsOf, Type
from convgen.codegen.planning.view import View
from convgen.runtime.base import cache_folder, locks
from convgen.runtime.base.tensors import TORCH_DTYPES, Tensors, memory_of
from convgen.runtime.gpu import kernels, triton_internals

_WIDENED = ("bfloat16", "float8_e4m3fn")  # in the interpreter
_first_launch = locks.Lock()  # Triton loads a binary in several steps, which another thread must not see half done


class Launcher:
    """A plan with its kernels loaded and its arguments in order, so that a call only fills in the tensors.

    It serves one device.
    """

    def __init__(self, plan: Plan, package: Path | None = None) -> None:
        self.plan = plan
        bind = _Interpreted if triton_internals.interpreting() else _Bound
        self._launches = [bind(launch, package) for launch in plan.launches]
        self._scratch = [(name, view.span, TORCH_DTYPES[view.dtype]) for name, view in plan.scratch.items()]
        self._spans = {name: span.of for launch in plan.launches for name, span in launch.spans.items()}
        self.origin = self._launches[plan.launches.index(plan.main)].origin

    def __call__(self, tensors: Tensors) -> None:
        """`tensors` maps the plan's buffers to memory, results included."""
        tensors = self._with_scratch(tensors) if self._scratch else tensors
        tensors = self._with_parts(tensors) if self.plan.parts else tensors
        for launch in self._launches:
            launch(tensors)

    def compile(self, tensors: Tensors) -> list[Any]:
        """Launches through Triton's own lookup, and returns its compiled kernels. Parts are given like any buffer."""
        numbers = (one for launch in self.plan.launches for one in launch.arguments.values() if isinstance(one, Given))
        examples: dict[str, Any] = {one.name: one.example for one in numbers}
        tensors = self._with_scratch(tensors | examples)
        return [launch.through_triton(launch.values(tensors)) for launch in self._launches]

    def _with_scratch(self, tensors: Tensors) -> Tensors:
        like, spans = next(iter(tensors.values())), self._spans
        return {
            name: like.new_empty(spans[name](tensors) if name in spans else size, dtype=dtype)
            for name, size, dtype in self._scratch
        } | tensors

    def _with_parts(self, tensors: Tensors) -> Tensors:
        parts = {}
        for part in self.plan.parts:
            whole, view = tensors[part.whole].data, part.view
            parts[view.buffer] = whole.as_strided(view.shape, view.strides, whole.storage_offset() + part.offset)
        return tensors | parts


class _Bound:
    def __init__(self, launch: Launch, package: Path | None) -> None:
        loaded = kernels.load(launch.kernel, package)
        arguments = [launch.arguments[name] for name in loaded.parameters]
        self.launch, self.origin = launch, loaded.origin
        self._function = loaded.function
        self._values: list[Any] = [getattr(tl, value.name) if isinstance(value, Type) else value for value in arguments]
        self._pointers = [(index, value.buffer) for index, value in enumerate(arguments) if isinstance(value, View)]
        self._boxes = [(index, value) for index, value in enumerate(arguments) if isinstance(value, Boxes)]
        self._descriptors = {
            index: triton_internals.descriptors(boxes.view.shape, boxes.view.strides, boxes.box)
            for index, boxes in self._boxes
        }
        self._late = [(index, value.of) for index, value in enumerate(arguments) if isinstance(value, RowsOf | Given)]
        self.binary: Callable[..., None] | None = None  # with its grid, where that is fixed
        self._compiled: Any = None

    def __call__(self, tensors: Tensors) -> None:
        if self.binary is not None:
            self.binary(*self.values(tensors))
            return
        programs = self.programs(tensors)
        if again := triton_internals.relaunch(self._compiled, programs):
            again(*self.values(tensors))
            return
        with _first_launch, triton_internals.users_cache():
            try:
                compiled = self.through_triton(self.values(tensors), programs)
            except triton_internals.CACHE_ERRORS as error:
                remedy = "Set TRITON_CACHE_DIR to an empty, writable folder, or each process will compile again."
                cache_folder.warn_once(f"convgen cannot use Triton's cache ({error}). {remedy}")
                with triton_internals.cache_in(_spare_folder().name):
                    compiled = self.through_triton(self.values(tensors), programs)
        # A plan fixes every size and alignment, so Triton need not search for the binary again.
        self._compiled = compiled
        if self.launch.grid is None:
            self.binary = triton_internals.relaunch(compiled, programs)

    def programs(self, tensors: Tensors) -> int:
        grid = self.launch.grid
        return self.launch.programs if grid is None else grid.of(tensors)

    def values(self, tensors: Tensors) -> list[Any]:
        values = self._values.copy()
        for index, buffer in self._pointers:
            values[index] = tensors[buffer]
        for index, read in self._late:
            values[index] = read(tensors)
        for index, boxes in self._boxes:
            values[index] = self._descriptors[index](tensors[boxes.view.buffer])
        return values

    def through_triton(self, values: list[Any], programs: int | None = None) -> Any:
        # Triton has announced that it will stop fusing multiplies with adds unless asked.
        options = {"num_warps": self.launch.warps, "num_stages": self.launch.stages, "enable_fp_fusion": True}
        return self._function[(programs or self.launch.programs,)](*values, **options)


@cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="convgen-", ignore_cleanup_errors=True)


class _Interpreted(_Bound):
    """The interpreter garbles and truncates bfloat16, and loses FP8's NaN. So both pass through float32."""

    def __call__(self, tensors: Tensors) -> None:
        widened = {}
        for view in self.launch.views():
            # The interpreter writes every argument back, so it gets aliases whose version counters nobody watches.
            tensor = tensors[view.buffer].data
            if view.dtype in _WIDENED:
                tensor = memory_of(tensor).float().as_strided(tensor.shape, tensor.stride())
            widened[view.buffer] = tensor
        # A GPU does not warn of overflow or NaN either.
        with triton_internals.interpreter_turn(), numpy.errstate(all="ignore"):
            self.through_triton(self.values(tensors | widened), self.programs(tensors))
        for view in self.launch.writes:
            if view.dtype in _WIDENED:
                memory_of(tensors[view.buffer].data).copy_(memory_of(widened[view.buffer]))
