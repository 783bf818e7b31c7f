"""Runs a plan. Calls, the tuner and `convgen compile` all launch through here."""

from pathlib import Path
from typing import Any

import numpy
import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from convgen.codegen.plan import Boxes, Launch, Plan, Type
from convgen.codegen.view import View
from convgen.runtime import kernels, triton_internals
from convgen.runtime.tensors import TORCH_DTYPES, Tensors, memory_of


class Launcher:
    """A plan with its kernels loaded and its arguments in order, so that a call only fills in the tensors."""

    def __init__(self, plan: Plan, package: Path | None = None) -> None:
        self.plan = plan
        bind = _Interpreted if triton_internals.interpreting() else _Bound
        self._launches = [bind(launch, package) for launch in plan.launches]
        self._scratch = [(name, view.span, TORCH_DTYPES[view.dtype]) for name, view in plan.scratch.items()]
        self.origin = self._launches[plan.launches.index(plan.main)].origin

    def __call__(self, tensors: Tensors) -> list[Any]:
        """`tensors` maps the plan's buffers to memory, results included. Returns Triton's compiled kernels."""
        if self._scratch:
            like = next(iter(tensors.values()))
            tensors = {name: like.new_empty(size, dtype=dtype) for name, size, dtype in self._scratch} | tensors
        return [launch(tensors) for launch in self._launches]


class _Bound:
    def __init__(self, launch: Launch, package: Path | None) -> None:
        loaded = kernels.load(launch.kernel, package)
        arguments = [launch.arguments[name] for name in loaded.parameters]
        self.launch, self.origin = launch, loaded.origin
        self._run = loaded.function[(launch.programs,)]
        self._values: list[Any] = [getattr(tl, value.name) if isinstance(value, Type) else value for value in arguments]
        self._pointers = [(index, value.buffer) for index, value in enumerate(arguments) if isinstance(value, View)]
        self._boxes = [(index, value) for index, value in enumerate(arguments) if isinstance(value, Boxes)]

    def __call__(self, tensors: Tensors) -> Any:
        values = self._values.copy()
        for index, buffer in self._pointers:
            values[index] = tensors[buffer]
        for index, boxes in self._boxes:
            view = boxes.view
            values[index] = TensorDescriptor(
                tensors[view.buffer], list(view.shape), list(view.strides), list(boxes.box)
            )
        # Triton has announced that it will stop fusing multiplies with adds unless asked.
        return self._run(*values, num_warps=self.launch.warps, num_stages=self.launch.stages, enable_fp_fusion=True)


class _Interpreted(_Bound):
    """The interpreter computes garbage from bfloat16 and truncates to it, so such tensors pass through float32."""

    def __call__(self, tensors: Tensors) -> Any:
        widened = {}
        for view in sorted(self.launch.views(), key=lambda view: view.span):
            # The interpreter writes every argument back, so it gets aliases whose version counters nobody watches.
            tensor = tensors[view.buffer].data
            widened[view.buffer] = memory_of(tensor, view).float() if tensor.dtype == torch.bfloat16 else tensor
        # A GPU does not warn of overflow or NaN either.
        with triton_internals.interpreter_turn(), numpy.errstate(all="ignore"):
            super().__call__(widened)
        for view in self.launch.writes:
            if view.dtype == "bfloat16":
                memory_of(tensors[view.buffer].data, view).copy_(widened[view.buffer][: view.span])
