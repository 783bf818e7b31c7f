"""A call of a convolution or its transpose."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual

from convgen.codegen.errors import SpecError
from convgen.codegen.planning.problem import ConvProblem
from convgen.codegen.planning.view import is_channels_last
from convgen.codegen.specs.epilogue import Epilogue
from convgen.codegen.specs.geometry import OPERANDS_OF, RESULT_OF, Shape
from convgen.runtime.base import subclasses
from convgen.runtime.base.tensors import Tensors, in_layout, widened, without_autocast
from convgen.runtime.call import Facts, Job, Pass, Results
from convgen.runtime.calls.dense import DenseCall
from convgen.runtime.passes import conv_autograd, routing
from convgen.runtime.torch_backend import convs, precision


class ConvCall(DenseCall):
    function = conv_autograd.Convolution

    def _prepare(self, given: dict[str, Facts]) -> None:
        spec, x, result = self.spec, self.geometry.input_shape, self.geometry.result_shape
        shown, prefix = self._as_given(result), self._as_given((*x[:2], spec.prefix, *x[3:]))
        for name, shape in (("bias", result[1:2]), ("residual", shown), ("prefix", prefix)):
            if getattr(spec, name) and name not in given:
                raise SpecError(f"{name} is None, but the spec declares one. Pass a tensor of shape {shape}.")
            if name in given and given[name][0] != shape:
                other = f"x is {self._as_given(x)}" if name == "prefix" else f"the result is {shown}"
                raise SpecError(f"{name} has shape {tuple(given[name][0])}, but {other}. Use {shape}.")
        self._pass_name, self._epilogue = self.geometry.swap("forward"), spec.epilogue
        self._weight_channels_last = is_channels_last(*given["weight"][:2])
        self.torch_passes = convs.TorchConvs(self.geometry)
        self._wider = precision.of_convolution(self.geometry, self.dtype, self.place)
        bare = not (spec.transposed or spec.residual or spec.activation or "prefix" in given or self._wider)
        self._operator = self.torch_passes.single_operator() if bare else None

    def _as_given(self, shape: Shape) -> Shape:
        return shape if self.channel_axis == 1 else (shape[0], *shape[2:], shape[1])

    @property
    def torch_has_it(self) -> bool:
        return len(self.geometry.pads) <= precision.NATIVE_DIMS

    def run(self, tensors: Tensors, job: Job | None) -> tuple[Tensor, ...]:
        if job is None and self._operator:
            function, options = self._operator
            result = function(tensors["x"], tensors["weight"], tensors.get("bias"), *options)
            return (result if not self.channels_last and result.is_contiguous() else self.laid_out(result),)
        if self.geometry.transposed:
            tensors = {"y" if name == "x" else name: tensor for name, tensor in tensors.items()}
        if job is None:
            return self.on_torch(self._pass_name, tensors, self._epilogue, False)
        if "prefix" in tensors and not self.geometry.prefix:  # one of no cells, as before a stream's first chunk
            tensors = {name: tensor for name, tensor in tensors.items() if name != "prefix"}
        return routing.run(Pass(job, self._pass_name, self._epilogue), tensors)[:1]

    def takes(self, pass_name: str, tensors: Tensors) -> bool:
        sizes = self.geometry
        result = sizes.shape_of(RESULT_OF[pass_name])
        shapes = {"x": sizes.x, "weight": sizes.weight, "y": sizes.y, "bias": result[1:2], "residual": result}
        if "prefix" in tensors and "x" in tensors and sizes.prefix:
            shapes |= {"x": sizes.input_shape, "prefix": (*sizes.x[:2], sizes.prefix, *sizes.x[3:])}
        return set(OPERANDS_OF[pass_name]) <= tensors.keys() and all(
            (tensor.shape, tensor.dtype, tensor.device) == (shapes.get(name), self.dtype, self.place)
            for name, tensor in tensors.items()
        )

    def with_tangents(self, one: Pass, tensors: Tensors) -> Results:
        duals = {name: unpack_dual(tensor) for name, tensor in _joined(tensors).items()}
        operands = {name: duals[name].primal for name in OPERANDS_OF[one.name]}
        # The bias and the residual join the sum before it is rounded.
        linear = Pass(one.job, one.name, replace(one.epilogue, activation=None))
        total = routing.run(linear, {name: dual.primal for name, dual in duals.items()})[0]
        terms = []
        for name, (_, tangent) in duals.items():
            if tangent is not None and name in operands:
                terms.append(routing.run(Pass(one.job, one.name), operands | {name: tangent})[0])
            elif tangent is not None:
                terms.append(convs.add_bias(torch.zeros_like(total), tangent) if name == "bias" else tangent)
        if terms:
            total = make_dual(total, sum(terms, start=torch.zeros_like(total)))
        result = convs.activate(one.epilogue.activation, total) if one.epilogue.activation else total
        return result, total if one.with_extra and one.name != "grad_weight" else None

    def on_torch(self, pass_name: str, tensors: Tensors, epilogue: Epilogue, with_extra: bool) -> tuple[Tensor, ...]:
        if (
            self._wider
            and (dtype := next(iter(tensors.values())).dtype) not in (self._wider, torch.float64)
            and not subclasses.must_see_call(map(type, tensors.values()))
        ):
            with without_autocast(self.place):
                wide = {name: widened(tensor, self._wider) for name, tensor in tensors.items()}
                return tuple(result.to(dtype) for result in self.on_torch(pass_name, wide, epilogue, with_extra))
        if "prefix" in tensors:
            tensors = _joined(tensors)
        if pass_name == "grad_weight":
            y = tensors["y"]
            weight = in_layout(self.torch_passes.grad_weight(tensors["x"], y), self._weight_channels_last)
            return (weight, y.sum([0, *range(2, y.ndim)])) if with_extra else (weight,)
        if pass_name == "forward":
            total = self.torch_passes.forward(tensors["x"], tensors["weight"], tensors.get("bias"))
        else:
            total = self.torch_passes.grad_input(tensors["y"], tensors["weight"], tensors.get("bias"))
        if epilogue.residual:
            total = total + tensors["residual"]
        total = self.laid_out(total)
        result = convs.activate(epilogue.activation, total) if epilogue.activation else total
        return (result, total) if with_extra else (result,)

    def dense_problem(self, pass_name: str, dtype: str, tf32: bool) -> ConvProblem:
        return ConvProblem.dense(self.geometry, pass_name, dtype, self.is_channels_last(RESULT_OF[pass_name]), tf32)

    def is_channels_last(self, tensor: str) -> bool:
        return self._weight_channels_last if tensor == "weight" else self.channels_last


def _joined(tensors: Tensors) -> Tensors:
    """With the prefix as a part of x, for what cannot read it where it lies."""
    if "prefix" not in tensors:
        return tensors
    rest = {name: tensor for name, tensor in tensors.items() if name != "prefix"}
    return rest | {"x": torch.cat([tensors["prefix"], tensors["x"]], 2)}
