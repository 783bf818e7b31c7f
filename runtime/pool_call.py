"""A call of a pool or of max_unpool, and its derivatives."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.epilogue import Epilogue
from convgen.codegen.errors import SpecError
from convgen.codegen.problem import PoolProblem
from convgen.runtime import device, dispatch, torch_pools
from convgen.runtime.call import Call, Facts, Job
from convgen.runtime.tensors import Tensors, widened

_PLAIN = Epilogue()


class PoolCall(Call):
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
        if indices is not None:
            self._check_indices(indices)
        if power is not None:
            x = widened(x) if power == 1 else _raised(widened(x), power)
        if job is None:
            operands = {"x": x} if indices is None else {"x": x, "choices": indices}
            # On a CPU, autocast would widen some of PyTorch's pools.
            with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
                results = self.on_torch("forward", operands, _PLAIN, self.pool.returns_indices)
        else:
            remembers = self.pool.returns_indices or (self.pool.selects and x.requires_grad and torch.is_grad_enabled())
            results = _Pass.apply(job, "forward", remembers, x, indices)[: 1 + self.pool.returns_indices]
        if power is not None:
            return (_raised(results[0] * self.geometry.window.taps, 1 / power).to(self.dtype),)
        return results

    def on_torch(self, pass_name: str, tensors: Tensors, epilogue: Epilogue, with_extra: bool) -> tuple[Tensor, ...]:  # noqa: ARG002
        if pass_name == "forward":
            results = self.passes.forward(tensors["x"], tensors.get("choices"), with_extra)
        else:
            results = (self.passes.grad_input(tensors["y"], tensors.get("choices")),)
        return tuple(map(self.laid_out, results))

    def dense_problem(self, pass_name: str, dtype: str, tf32: bool) -> PoolProblem:  # noqa: ARG002
        return PoolProblem.dense(self.geometry, self.pool, pass_name, dtype, self.channels_last)

    def _check_indices(self, indices: Tensor) -> None:
        cells = math.prod(self.geometry.y[2:])
        readable = indices.numel() and not indices.is_meta and dispatch.are_plain({"indices": indices})
        if readable and not (indices.is_cuda and device.device_for(self.place).capturing()):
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


class _Pass(torch.autograd.Function):
    """Given the choices, both passes are linear, and each is the other's gradient."""

    @staticmethod
    def forward(
        ctx: Any, job: Job, pass_name: str, remembers: bool, operand: Tensor, choices: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        tensors = {"x" if pass_name == "forward" else "y": operand} | ({} if choices is None else {"choices": choices})
        result, *extra = dispatch.run_pass(job, pass_name, tensors, _PLAIN, remembers)
        ctx.job, ctx.pass_name = job, pass_name
        ctx.save_for_backward(extra[0] if remembers else choices)
        ctx.mark_non_differentiable(*extra)
        ctx.set_materialize_grads(False)
        return result, extra[0] if remembers else None

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        (choices,), call = ctx.saved_tensors, ctx.job.call
        if grad is not None and ctx.pass_name == "grad_input" and call.pool.selects:
            # A second derivative takes the cells that were chosen before, which no kernel does.
            grad = torch_pools.gather(grad, call.passes.as_indices(choices), 0.0)
        elif grad is not None:
            grad = _Pass.apply(
                ctx.job, "grad_input" if ctx.pass_name == "forward" else "forward", False, grad, choices
            )[0]
        return None, None, None, grad, None
