"""A call, checked and resolved: all that the passes of one op on one input have in common."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.planning.problem import Problem
from convgen.codegen.specs.epilogue import Epilogue
from convgen.codegen.specs.geometry import OPERANDS_OF, Geometry
from convgen.codegen.specs.spec import Spec
from convgen.codegen.specs.values import DTYPES, either
from convgen.runtime.base.tensors import DTYPE_NAMES, Tensors, readable
from convgen.runtime.gpu import device

# A tensor's shape, strides, dtype and device: what a call's checks and plans depend on.
Facts = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]


def facts(name: str, tensor: Any) -> Facts:
    if not isinstance(tensor, Tensor):
        raise SpecError(f"{name} is a {type(tensor).__name__}. Pass a torch.Tensor.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise SpecError(f"{name} is not a dense tensor. Convert it first, as with to_dense().")
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


class Job(NamedTuple):
    """A call with the settings of its forward pass, which the backward pass's thread would not see."""

    call: "Call"
    backend: str
    tf32: bool


class Pass(NamedTuple):
    job: Job
    name: str  # of the convolution's own pass: a transposed op's forward pass is its "grad_input"
    epilogue: Epilogue = Epilogue()
    with_extra: bool = False  # also gives `Problem.extra`


Results = tuple[Tensor, Tensor | None]  # a pass's result, and its extra


class Call(ABC):
    # Records a pass for autograd. It takes the pass, what runs it, and then tensors by `operand_names`.
    function: ClassVar[type[torch.autograd.Function]]
    geometry: Geometry

    def __init__(self, spec: Spec, package: Path | None, dtype: torch.dtype, place: torch.device) -> None:
        self.spec, self.package, self.dtype, self.place = spec, package, dtype, place
        self.on_meta, self.may_use_tf32 = self.place.type == "meta", self.dtype == torch.float32 and not spec.pool
        self.won_a_pass = False  # whether a generated kernel has been chosen for any
        self.lost_passes: set[object] = set()  # those that PyTorch keeps, with the settings under which it does
        self.memo: dict[object, Any] = {}  # launchers, results' layouts and the like, by what else they depend on

    @abstractmethod
    def run(self, tensors: Tensors, job: Job | None) -> tuple[Tensor, ...]:
        """The op's differentiable results. With no job, straight from PyTorch's operators and autograd."""

    @abstractmethod
    def on_torch(self, pass_name: str, tensors: Tensors, epilogue: Epilogue, with_extra: bool) -> tuple[Tensor, ...]:
        """One pass on PyTorch's operators: its result and, if asked, `Problem.extra`."""

    @abstractmethod
    def dense_problem(self, pass_name: str, dtype: str, tf32: bool) -> Problem:
        """With dense operands, and the result as this call lays it out."""

    @property
    @abstractmethod
    def torch_has_it(self) -> bool:
        """Whether PyTorch has an operator for this, and does not need it pieced together."""

    @abstractmethod
    def results(self, pass_name: str, like: Tensor, with_extra: bool) -> Tensors:
        """Uninitialised, by their buffers' names."""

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

    def tables(self, pass_name: str) -> Tensors:  # noqa: ARG002 - only sparse calls have any
        """What the pass's kernels read besides its operands."""
        return {}

    def operand_names(self, pass_name: str) -> tuple[str, ...]:
        """Of every tensor that the pass can take, optional ones too."""
        names = OPERANDS_OF[pass_name]
        return (names[0], "choices") if self.spec.pool else (*names, "bias", "residual", "prefix")

    def saves_extra(self, one: Pass) -> bool:
        """Whether the pass's gradient needs its extra."""
        if self.spec.pool:
            return self.spec.pool.selects and one.name == "forward"
        return one.epilogue.activation is not None and one.epilogue.activation.needs_input

    @cached_property
    def can_race(self) -> bool:
        return device.kernels_can_race(self.place)

    @cached_property
    def kernel_device(self) -> device.Device:
        return device.device_for(self.place)

    def check_kernels_run(self) -> None:
        with blame(self.spec.subject):
            _ = self.kernel_device


def check_types(spec: Spec, given: dict[str, Facts]) -> None:
    _, _, own_dtype, own_place = given["x"]
    if DTYPE_NAMES.get(own_dtype) not in DTYPES:
        raise SpecError(f"x has dtype {own_dtype}. Use {either(DTYPES)}.")
    if spec.dtype not in (None, DTYPE_NAMES[own_dtype]):
        raise SpecError(f'x has dtype {own_dtype}, but the spec has dtype = "{spec.dtype}". Make them agree.')
    for name, (_, _, dtype, place) in given.items():
        if dtype != own_dtype and name != "indices":
            raise SpecError(f"{name} has dtype {dtype}, but x has {own_dtype}. Cast one, or use torch.autocast.")
        if place != own_place:
            raise SpecError(f"{name} is on {place}, but x is on {own_place}. Move them to one device.")
