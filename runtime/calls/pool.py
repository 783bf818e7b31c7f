"""A call of a pool or of max_unpool."""

import math

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.codegen.planning.problem import PoolProblem
from convgen.codegen.specs.epilogue import PLAIN, Epilogue
from convgen.codegen.specs.geometry import FACTORS_OF
from convgen.codegen.specs.prologue import Prologue
from convgen.runtime.base.tensors import TORCH_DTYPES, Tensors
from convgen.runtime.calls.checks import Facts
from convgen.runtime.calls.dense import DenseCall
from convgen.runtime.gpu import device
from convgen.runtime.torch_backend import axis_pools
from convgen.runtime.torch_backend.choices import as_indices, gather
from convgen.runtime.torch_backend.pools import TorchPools


class PoolCall(DenseCall):
    # Whether an element that max_unpool overwrites gets its cell's gradient all the same, as in PyTorch.
    credits_repeats = False

    def _prepare(self, given: dict[str, Facts]) -> None:
        assert self.spec.pool is not None
        self.pool = self.spec.pool
        if self.pool.kind == "unpool":
            shape = tuple(given["x"][0])
            if "indices" not in given or given["indices"][::2] != (shape, torch.int64):
                raise SpecError(
                    f"indices do not suit input {shape}. Pass the int64 tensor of that shape from max_pool."
                )
        self.torch_passes = TorchPools(self.geometry, self.pool, self.spec.ceil_mode, self.dtype, self.place)

    @property
    def torch_has_it(self) -> bool:
        return self.torch_passes.native.applies

    def as_sums(self, pooled: Tensor) -> Tensor:
        """An Lp pool's kernel gives the mean of each window."""
        return pooled * self.geometry.window.taps

    def scaled_norm(self, x: Tensor) -> Tensor:
        return axis_pools.norm(self.geometry, self.pool, x, power=self.spec.p)

    def takes(self, pass_name: str, epilogue: Epilogue, prologue: Prologue | None, tensors: Tensors) -> bool:
        name, choices, unpools = FACTORS_OF[pass_name][0], tensors.get("choices"), self.pool.kind == "unpool"
        if epilogue != PLAIN or prologue or "prefix" in tensors or tensors[name].shape != self.geometry.shape_of(name):
            return False
        if not (unpools or (self.pool.selects and pass_name == "grad_input")):
            return choices is None
        dtypes = (torch.int64, TORCH_DTYPES[self.pool.choice_dtype(self.geometry.window)])
        shape = self.geometry.x if unpools else self.geometry.y
        return (
            choices is not None and (choices.shape, choices.device) == (shape, self.place) and choices.dtype in dtypes
        )

    def chosen_values(self, x: Tensor, choices: Tensor) -> Tensor:
        return gather(x, as_indices(self.geometry, choices), 0.0)

    def on_torch(
        self,
        pass_name: str,
        tensors: Tensors,
        epilogue: Epilogue,  # noqa: ARG002
        with_extra: bool,
        prologue: Prologue | None = None,  # noqa: ARG002
    ) -> tuple[Tensor, ...]:
        if pass_name == "forward":
            results = self.torch_passes.forward(tensors["x"], tensors.get("choices"), with_extra)
        else:
            results = (self.torch_passes.grad_input(tensors["y"], tensors.get("choices")),)
        return tuple(map(self.laid_out, results))

    def dense_problem(self, pass_name: str, dtype: str, tf32: bool) -> PoolProblem:  # noqa: ARG002
        return PoolProblem.dense(self.geometry, self.pool, pass_name, dtype, self.channels_last)

    def check_values(self, tensors: Tensors) -> None:
        if self.pool.kind != "unpool" or "x" not in tensors:
            return
        indices, cells = tensors["choices"], math.prod(self.geometry.y[2:])
        if indices.numel() and not (indices.is_cuda and device.device_for(self.place).capturing()):
            least, most = torch.stack(indices.aminmax()).tolist()
            if least < -1 or most >= cells:
                raise SpecError(
                    f"{self.spec.subject}: index {least if least < -1 else most} lies outside output_size = "
                    f"{self.spec.output_size}. Use the size that was pooled: indices run from 0 to {cells - 1}."
                )
