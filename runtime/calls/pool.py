"""A call of a pool or of max_unpool."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual

from convgen.codegen.errors import SpecError
from convgen.codegen.planning.problem import PoolProblem
from convgen.codegen.specs.epilogue import Epilogue
from convgen.runtime.base import torch_internals
from convgen.runtime.base.tensors import TORCH_DTYPES, Tensors, may_need_grad, without_autocast
from convgen.runtime.call import Facts, Job, Pass, Results
from convgen.runtime.calls import lp_pool
from convgen.runtime.calls.dense import DenseCall
from convgen.runtime.gpu import device
from convgen.runtime.passes import routing
from convgen.runtime.passes.pool_autograd import Pooling, linear_pass
from convgen.runtime.torch_backend import axis_pools
from convgen.runtime.torch_backend.choices import as_indices, gather, without_repeats
from convgen.runtime.torch_backend.pools import TorchPools

_PLAIN = Epilogue()


class PoolCall(DenseCall):
    function = Pooling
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

    def run(self, tensors: Tensors, job: Job | None) -> tuple[Tensor, ...]:
        x, indices = tensors["x"], tensors.get("indices")
        if self.spec.op == "lp_pool":
            scaled = partial(axis_pools.norm, self.geometry, self.pool, power=self.spec.p)
            taps = self.geometry.window.taps
            norm = lp_pool.run(self, job, x, lambda powers: self._pooled({"x": powers}, job)[0] * taps, scaled)
            return (self.laid_out(norm),)
        if indices is None:
            return self._pooled({"x": x}, job)
        has_values = not indices.is_meta and routing.can_launch([indices])
        if has_values:
            self.check_values({"x": x, "choices": indices})
        if not self.credits_repeats and (may_need_grad(x) or not has_values):
            indices = without_repeats(indices, math.prod(self.geometry.y[2:]))
        return self._pooled({"x": x, "choices": indices}, job)

    def _pooled(self, operands: Tensors, job: Job | None) -> tuple[Tensor, ...]:
        if job is None:
            if not torch_internals.is_any_autocast_enabled():  # even an idle `with` is a share of a small pool's time
                return self.on_torch("forward", operands, _PLAIN, self.pool.returns_indices)
            # On a CPU, autocast would widen some of PyTorch's pools.
            with without_autocast(self.place):
                return self.on_torch("forward", operands, _PLAIN, self.pool.returns_indices)
        result, made = routing.run(Pass(job, "forward", _PLAIN, self.pool.returns_indices), operands)
        return (result, made) if self.pool.returns_indices and made is not None else (result,)

    def takes(self, pass_name: str, tensors: Tensors) -> bool:
        name, choices, unpools = self.operand_names(pass_name)[0], tensors.get("choices"), self.pool.kind == "unpool"
        if tensors[name].shape != self.geometry.shape_of(name):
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

    def with_tangents(self, one: Pass, tensors: Tensors) -> Results:
        name = self.operand_names(one.name)[0]
        primal, tangent = unpack_dual(tensors[name])
        result, made = routing.run(one._replace(with_extra=self.saves_extra(one)), tensors | {name: primal})
        result = make_dual(result, linear_pass(one, tangent, tensors.get("choices", made)))
        return result, made if one.with_extra else None

    def on_torch(self, pass_name: str, tensors: Tensors, epilogue: Epilogue, with_extra: bool) -> tuple[Tensor, ...]:  # noqa: ARG002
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
