"""A call of a convolution or its transpose."""

from torch import Tensor

from convgen.codegen.epilogue import Epilogue
from convgen.codegen.errors import SpecError
from convgen.codegen.geometry import RESULT_OF
from convgen.codegen.problem import ConvProblem
from convgen.codegen.view import is_channels_last
from convgen.runtime import conv_autograd, torch_convs
from convgen.runtime.call import Call, Facts, Job
from convgen.runtime.tensors import Tensors, in_layout


class ConvCall(Call):
    def _prepare(self, given: dict[str, Facts]) -> None:
        result = self.geometry.result_shape
        shown = result if self.channel_axis == 1 else (result[0], *result[2:], result[1])
        for name, declared, shape in (("bias", self.spec.bias, result[1:2]), ("residual", self.spec.residual, shown)):
            if declared and name not in given:
                raise SpecError(f"{name} is None, but the spec has {name} = true. Pass a tensor of shape {shape}.")
            if declared and given[name][0] != shape:
                raise SpecError(f"{name} has shape {tuple(given[name][0])}, but the result is {shown}. Use {shape}.")
        self._pass_name, self._epilogue = self.geometry.swap("forward"), self.spec.epilogue
        self._weight_channels_last = is_channels_last(*given["weight"][:2])
        self._passes = torch_convs.TorchConvs(self.geometry)

    @property
    def torch_has_it(self) -> bool:
        return len(self.geometry.pads) <= torch_convs.NATIVE_DIMS

    def run(self, tensors: Tensors, job: Job | None) -> tuple[Tensor, ...]:
        if self.geometry.transposed:
            tensors = {"y" if name == "x" else name: tensor for name, tensor in tensors.items()}
        if job is None:
            return self.on_torch(self._pass_name, tensors, self._epilogue, with_extra=False)
        return (conv_autograd.apply(job, self._pass_name, tensors, self._epilogue),)

    def on_torch(self, pass_name: str, tensors: Tensors, epilogue: Epilogue, with_extra: bool) -> tuple[Tensor, ...]:
        if pass_name == "grad_weight":
            y = tensors["y"]
            weight = in_layout(self._passes.grad_weight(tensors["x"], y), self._weight_channels_last)
            return (weight, y.sum([0, *range(2, y.ndim)])) if with_extra else (weight,)
        if pass_name == "forward":
            total = self._passes.forward(tensors["x"], tensors["weight"], tensors.get("bias"))
        else:
            total = self._passes.grad_input(tensors["y"], tensors["weight"], tensors.get("bias"))
        if epilogue.residual:
            total = total + tensors["residual"]
        total = self.laid_out(total)
        result = torch_convs.activate(epilogue.activation, total) if epilogue.activation else total
        return (result, total) if with_extra else (result,)

    def dense_problem(self, pass_name: str, dtype: str, tf32: bool) -> ConvProblem:
        return ConvProblem.dense(self.geometry, pass_name, dtype, self.is_channels_last(RESULT_OF[pass_name]), tf32)

    def is_channels_last(self, tensor: str) -> bool:
        return self._weight_channels_last if tensor == "weight" else self.channels_last
