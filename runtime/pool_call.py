"""A call of a pool or of max_unpool, and its derivatives."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual

from convgen.codegen.epilogue import Epilogue
from convgen.codegen.errors import SpecError
from convgen.codegen.problem import PoolProblem
from convgen.runtime import device, passes, torch_pools
from convgen.runtime.call import Call, Facts, Job, Pass, Results
from convgen.runtime.graphs import untraced
from convgen.runtime.tensors import TORCH_DTYPES, Tensors, widened

_PLAIN = Epilogue()


class Pooling(torch.autograd.Function):
    """Given the choices, both passes are linear, and each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, one: Pass, run: passes.Runner, operand: Tensor, choices: Tensor | None) -> Results:
        result, made = run(one, passes.named(one, (operand, choices)))
        ctx.one = one
        ctx.save_for_backward(choices if made is None else made)
        if made is not None:
            ctx.mark_non_differentiable(made)
        ctx.set_materialize_grads(False)
        return result, made

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        (choices,), job = ctx.saved_tensors, ctx.one.job
        other = Pass(job, "grad_input" if ctx.one.name == "forward" else "forward")
        return None, None, None if grad is None else job.call.linear_pass(other, grad, choices), None


class PoolCall(Call):
    function = Pooling

    def _prepare(self, given: dict[str, Facts]) -> None:
        assert self.spec.pool is not None
        self.pool = self.spec.pool
        if self.pool.kind == "unpool":
            shape = tuple(given["x"][0])
            if "indices" not in given or given["indices"][::2] != (shape, torch.int64):
                raise SpecError(
                    f"indices do not suit input {shape}. Pass the int64 tensor of that shape from max_pool."
                )
        self.passes = torch_pools.TorchPools(self.geometry, self.pool, self.spec.ceil_mode, self.dtype, self.place)

    @property
    def torch_has_it(self) -> bool:
        return self.passes.native

    def run(self, tensors: Tensors, job: Job | None) -> tuple[Tensor, ...]:
        x, indices, power = tensors["x"], tensors.get("indices"), self.spec.p if self.spec.op == "lp_pool" else None
        if power is not None:
            x = widened(x) if power == 1 else _raised(widened(x), power)
        operands = {"x": x} if indices is None else {"x": x, "choices": indices}
        if indices is not None and not indices.is_meta and passes.can_launch([indices]):
            self.check_values(operands)
        if job is None:
            # On a CPU, autocast would widen some of PyTorch's pools.
            with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
                results = self.on_torch("forward", operands, _PLAIN, self.pool.returns_indices)
        else:
            result, made = passes.run(Pass(job, "forward", _PLAIN, self.pool.returns_indices), operands)
            results = (result, made) if self.pool.returns_indices and made is not None else (result,)
        if power is not None:
            return (_raised(results[0] * self.geometry.window.taps, 1 / power).to(self.dtype),)
        return results

    def operand_names(self, pass_name: str) -> tuple[str, ...]:
        return ("x" if pass_name == "forward" else "y", "choices")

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

    def saves_extra(self, one: Pass) -> bool:
        return self.pool.selects and one.name == "forward"

    def linear_pass(self, one: Pass, operand: Tensor, choices: Tensor | None) -> Tensor:
        """A pass with the cells that were chosen before."""
        if self.saves_extra(one):  # only derivatives past the first need this, and no kernel does it
            assert choices is not None
            return torch_pools.gather(operand, self.passes.as_indices(choices), 0.0)
        return passes.run(Pass(one.job, one.name), passes.named(one, (operand, choices)))[0]

    def with_tangents(self, one: Pass, tensors: Tensors) -> Results:
        name = self.operand_names(one.name)[0]
        primal, tangent = unpack_dual(tensors[name])
        result, made = passes.run(one._replace(with_extra=self.saves_extra(one)), tensors | {name: primal})
        result = make_dual(result, self.linear_pass(one, tangent, tensors.get("choices", made)))
        return result, made if one.with_extra else None

    def on_torch(self, pass_name: str, tensors: Tensors, epilogue: Epilogue, with_extra: bool) -> tuple[Tensor, ...]:  # noqa: ARG002
        if pass_name == "forward":
            results = self.passes.forward(tensors["x"], tensors.get("choices"), with_extra)
        else:
            results = (self.passes.grad_input(tensors["y"], tensors.get("choices")),)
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


def _raised(x: Tensor, power: float) -> Tensor:
    """x ** power. Up to 1, the slope at zero is taken as zero, as PyTorch's lp_pool has it."""
    if not 0 < power <= 1:
        return x**power
    return torch.where(x == 0, 0, torch.where(x == 0, 1, x) ** power)
