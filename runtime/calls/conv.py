"""A call of a convolution or its transpose."""

from dataclasses import replace

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.codegen.planning.problem import ConvProblem
from convgen.codegen.planning.view import is_channels_last
from convgen.codegen.specs.epilogue import PLAIN, Epilogue
from convgen.codegen.specs.geometry import FACTORS_OF, RESULT_OF
from convgen.runtime.base import subclasses
from convgen.runtime.base.tensors import Tensors, in_layout, widened, without_autocast
from convgen.runtime.calls.checks import Facts, channels_moved, check_operands, is_operand_type
from convgen.runtime.calls.dense import DenseCall
from convgen.runtime.torch_backend import convs, precision
from convgen.runtime.torch_backend.pointwise import TorchEpilogue


class ConvCall(DenseCall):
    def _prepare(self, given: dict[str, Facts]) -> None:
        spec, last = self.spec, self.channel_axis != 1
        check_operands(spec, {name: facts[0] for name, facts in given.items()}, self.geometry.result_shape, last)
        x = self.geometry.input_shape
        prefix = channels_moved((*x[:2], spec.prefix, *x[3:]), last)
        if spec.prefix and "prefix" not in given:
            raise SpecError(f"prefix is None, but the spec declares one. Pass a tensor of shape {prefix}.")
        if "prefix" in given and given["prefix"][0] != prefix:
            shape = tuple(given["prefix"][0])
            raise SpecError(f"prefix has shape {shape}, but x is {channels_moved(x, last)}. Use {prefix}.")
        self._weight_channels_last = is_channels_last(*given["weight"][:2])
        self.torch_passes = convs.TorchConvs(self.geometry)
        self._wider = precision.of_convolution(self.geometry, self.dtype, self.place)
        self._finish = _finisher(spec.epilogue)
        bare = not (spec.transposed or self._finish or "prefix" in given or self._wider)
        self._operator = self.torch_passes.single_operator() if bare else None

    @property
    def torch_has_it(self) -> bool:
        return len(self.geometry.pads) <= precision.NATIVE_DIMS

    def takes(self, pass_name: str, epilogue: Epilogue, tensors: Tensors) -> bool:
        sizes = self.geometry
        result = sizes.shape_of(RESULT_OF[pass_name])
        shapes = {"x": sizes.x, "weight": sizes.weight, "y": sizes.y}
        shapes |= {one.name: result[1:2] if one.per_channel else result for one in epilogue.operands}
        if "prefix" in tensors and "x" in tensors and sizes.prefix:
            shapes |= {"x": sizes.input_shape, "prefix": (*sizes.x[:2], sizes.prefix, *sizes.x[3:])}
        own = [one.name for one in epilogue.formula.operands] if epilogue.formula else []
        return {*FACTORS_OF[pass_name], *own} <= tensors.keys() and all(
            (tensor.shape, tensor.device) == (shapes.get(name), self.place)
            and (tensor.dtype == self.dtype or (name in own and is_operand_type(tensor.dtype, self.dtype)))
            for name, tensor in tensors.items()
        )

    def on_torch(self, pass_name: str, tensors: Tensors, epilogue: Epilogue, with_extra: bool) -> tuple[Tensor, ...]:
        if self._operator and epilogue is self.spec.epilogue and pass_name == "forward":  # the commonest call
            function, options = self._operator
            result = function(tensors["x"], tensors["weight"], tensors.get("bias"), *options)
            return (result if not self.channels_last and result.is_contiguous() else self.laid_out(result),)
        if (
            self._wider
            and (dtype := next(iter(tensors.values())).dtype) not in (self._wider, torch.float64)
            and not subclasses.must_see_call(map(type, tensors.values()))
        ):
            with without_autocast(self.place):
                wide = {name: widened(tensor, self._wider) for name, tensor in tensors.items()}
                return tuple(result.to(dtype) for result in self.on_torch(pass_name, wide, epilogue, with_extra))
        if "prefix" in tensors:
            tensors = joined(tensors)
        if pass_name == "grad_weight":
            y = tensors["y"]
            weight = in_layout(self.torch_passes.grad_weight(tensors["x"], y), self._weight_channels_last)
            return (weight, y.sum([0, *range(2, y.ndim)])) if with_extra else (weight,)
        convolve = self.torch_passes.forward if pass_name == "forward" else self.torch_passes.grad_input
        factors = (tensors[FACTORS_OF[pass_name][0]], tensors["weight"], tensors.get("bias"))
        finish = self._finish if epilogue is self.spec.epilogue else _finisher(epilogue)
        results = finish(convolve(*factors), tensors, with_extra) if finish else [convolve(*factors)]
        return tuple(self.laid_out(result) for result in results)

    def dense_problem(self, pass_name: str, dtype: str, tf32: bool) -> ConvProblem:
        return ConvProblem.dense(self.geometry, pass_name, dtype, self.is_channels_last(RESULT_OF[pass_name]), tf32)

    def is_channels_last(self, tensor: str) -> bool:
        return self._weight_channels_last if tensor == "weight" else self.channels_last


def _finisher(epilogue: Epilogue) -> TorchEpilogue | None:
    """For what is left once PyTorch's convolution has added the bias."""
    rest = replace(epilogue, bias=False)
    return None if rest == PLAIN else TorchEpilogue(rest)


def joined(tensors: Tensors) -> Tensors:
    """With the prefix as a part of x, for what cannot read it where it lies."""
    if "prefix" not in tensors:
        return tensors
    rest = {name: tensor for name, tensor in tensors.items() if name != "prefix"}
    return rest | {"x": torch.cat([tensors["prefix"], tensors["x"]], 2)}
