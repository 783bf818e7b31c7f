"""A call of a pool or of max_unpool."""

import math

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual

from convgen.codegen.epilogue import Epilogue
from convgen.codegen.errors import SpecError
from convgen.codegen.problem import PoolProblem
from convgen.runtime import device, passes
from convgen.runtime.call import Facts, Job, Pass, Results
from convgen.runtime.choices import as_indices, gather
from convgen.runtime.dense_call import DenseCall
from convgen.runtime.pool_autograd import Pooling, linear_pass, powers, raised
from convgen.runtime.tensors import TORCH_DTYPES, Tensors, without_autocast
from convgen.runtime.torch_backend.pools import TorchPools

_PLAIN = Epilogue()


class PoolCall(DenseCall):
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
        self.torch_passes = TorchPools(self.geometry, self.pool, self.spec.ceil_mode, self.dtype, self.place)

    @property
    def torch_has_it(self) -> bool:
        return self.torch_passes.native.applies

    def run(self, tensors: Tensors, job: Job | None) -> tuple[Tensor, ...]:
        x, indices, power = tensors["x"], tensors.get("indices"), self.spec.p if self.spec.op == "lp_pool" else None
        if power is not None:
            x = powers(x, power)
        operands = {"x": x} if indices is None else {"x": x, "choices": indices}
        if indices is not None and not indices.is_meta and passes.can_launch([indices]):
            self.check_values(operands)
        if job is None:
            # On a CPU, autocast would widen some of PyTorch's pools.
            with without_autocast(self.place):
                results = self.on_torch("forward", operands, _PLAIN, self.pool.returns_indices)
        else:
            result, made = passes.run(Pass(job, "forward", _PLAIN, self.pool.returns_indices), operands)
            results = (result, made) if self.pool.returns_indices and made is not None else (result,)
        if power is not None:
            return (raised(results[0] * self.geometry.window.taps, 1 / power).to(self.dtype),)
        return results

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
        result, made = passes.run(one._replace(with_extra=self.saves_extra(one)), tensors | {name: primal})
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
