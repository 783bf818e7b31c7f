"""A call, checked and resolved: all that the passes of one op on one input have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import blame
from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.problem import Problem
from convgen.codegen.specs.epilogue import PLAIN, Epilogue
from convgen.codegen.specs.geometry import Geometry
from convgen.codegen.specs.prologue import Prologue
from convgen.codegen.specs.spec import Spec
from convgen.codegen.specs.tensor_types import Types
from convgen.runtime.base import torch_internals
from convgen.runtime.base.tensors import Tensors, readable
from convgen.runtime.gpu import device


@dataclass(slots=True)
class Pass:
    """One pass of a call, with the settings of its forward pass, which the backward pass's thread would not see."""

    call: "Call"
    backend: str
    tf32: bool
    name: str  # of the convolution's own pass: a transposed op's forward pass is its "grad_input"
    epilogue: Epilogue = PLAIN
    with_extra: bool = False  # also gives `Problem.extra`
    prologue: Prologue | None = None  # for the op's input, which is then one of the factors
    # The launch that it came to, if that is settled. Run it again only on tensors that lie alike, or else a copy of it.
    ready: "Callable[[Tensors], Results] | None" = field(default=None, init=False)

    def other(self, name: str, with_extra: bool = False, prologue: Prologue | None = None) -> "Pass":
        """Of the same call, with no epilogue."""
        return Pass(self.call, self.backend, self.tf32, name, PLAIN, with_extra, prologue)

    @property
    def saves_extra(self) -> bool:
        """Whether a gradient of it can need its extra."""
        pool = self.call.spec.pool
        return pool.selects and self.name == "forward" if pool else self.epilogue.has_extra

    def needs_extra(self, tensors: Tensors) -> bool:
        """`saves_extra`, for the gradients that those tensors need."""
        if self.epilogue.formula is None:
            return self.saves_extra
        return self.epilogue.training(name for name, tensor in tensors.items() if tensor.requires_grad).has_extra


Results = tuple[Tensor, Tensor | None, *tuple[Tensor, ...]]  # a pass's result, its extra, and its totals
Layout = tuple[str, tuple[int, ...], tuple[int, ...], torch.dtype]  # a buffer's name, shape, strides and type


class Call(ABC):
    geometry: Geometry
    dtypes: Types = ()  # as a spec of this call has them

    def __init__(self, spec: Spec, package: Path | None, dtype: torch.dtype, place: torch.device) -> None:
        self.spec, self.package, self.dtype, self.place = spec, package, dtype, place
        self.on_meta, self.may_use_tf32 = self.place.type == "meta", self.dtype == torch.float32 and not spec.pool
        self.quantised = dtype.itemsize == 1
        self.won_a_pass = False  # whether a generated kernel has been chosen for any
        self.lost_passes: set[object] = set()  # those that PyTorch keeps, with the settings under which it does
        self.memo: dict[object, Any] = {}  # launchers, results' layouts and the like, by what else they depend on
        self.own_name = "grad_input" if spec.transposed else "forward"  # of the pass that gives the op's result
        self.rearranges = spec.transposed or bool(spec.operands)  # whether `arranged` has anything to do

    @abstractmethod
    def on_torch(
        self, pass_name: str, tensors: Tensors, epilogue: Epilogue, with_extra: bool, prologue: Prologue | None = None
    ) -> tuple[Tensor, ...]:
        """One pass on PyTorch's operators: its `Problem.results`."""

    @abstractmethod
    def dense_problem(self, pass_name: str, dtype: str, tf32: bool) -> Problem:
        """With dense operands, and the result as this call lays it out."""

    @property
    @abstractmethod
    def torch_has_it(self) -> bool:
        """Whether PyTorch has an operator for this, and does not need it pieced together."""

    @abstractmethod
    def layouts(self, pass_name: str, dtype: torch.dtype, with_extra: bool, epilogue: Epilogue) -> list[Layout]:
        """Of its `Problem.results`, for factors of that type."""

    @property
    @abstractmethod
    def traced_spec(self) -> Spec | None:
        """With this call's channels, dtype, layout and shape, if a spec can describe it."""

    def readable(self, tensors: Tensors) -> Tensors:
        """As kernels can read them."""
        for one in tensors.values():
            # A view of freed memory still has an address: its offset.
            if one.is_neg() or not one.data_ptr() or not one.untyped_storage().nbytes():
                with blame(self.spec.subject):
                    return {name: readable(name, tensor) for name, tensor in tensors.items()}
        return tensors

    def tables(self, pass_name: str, plan: Plan | None = None) -> Tensors:  # noqa: ARG002 - only sparse calls have any
        """What the pass's kernels read besides its operands: those of that plan, or else of any."""
        return {}

    def make_plausible(self, operands: Tensors, generator: torch.Generator) -> None:  # noqa: B027
        """Mends random operands in place, where just any values would check too little or too much."""

    def own_pass(self, backend: str) -> Pass:
        tf32 = self.may_use_tf32 and torch_internals.convolution_precision() == "tf32"
        return Pass(
            self, backend, tf32, self.own_name, self.spec.epilogue, self.spec.return_indices, self.spec.prologue
        )

    def arranged(self, given: Tensors) -> Tensors:
        """A convolution's arguments as its pass takes them: a transposed op's input is y, and operands expand."""
        tensors = {"y" if name == "x" and self.spec.transposed else name: one for name, one in given.items()}
        spec, sizes = self.spec, self.geometry
        for arguments, whole in ((spec.arguments, sizes.result_shape), (spec.prologue_arguments, sizes.input_shape)):
            for name, operand in arguments.items():
                if name != operand.name:
                    tensors.pop(name, None)
                    tensor = given[name].reshape(-1) if operand.per_channel else given[name]
                    tensors[operand.name] = tensor.expand(operand.shape(whole))
        return tensors

    def laid_out(self, result: Tensor) -> Tensor:
        """A result of PyTorch's operators, in the layout that convgen promises."""
        return result

    def results(self, pass_name: str, like: Tensor, with_extra: bool, epilogue: Epilogue) -> Tensors:
        """Uninitialised, by their buffers' names."""
        layouts = self.layouts(pass_name, like.dtype, with_extra, epilogue)
        return {name: like.new_empty_strided(shape, strides, dtype=dtype) for name, shape, strides, dtype in layouts}

    @cached_property
    def can_race(self) -> bool:
        return device.kernels_can_race(self.place)

    @cached_property
    def kernel_device(self) -> device.Device:
        return device.device_for(self.place)

    def check_kernels_run(self) -> None:
        with blame(self.spec.subject):
            _ = self.kernel_device
