"""A call of a convolution or its transpose."""

import math
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.codegen.planning.problem import ConvProblem
from convgen.codegen.planning.view import is_channels_last
from convgen.codegen.specs import tensor_types
from convgen.codegen.specs.epilogue import PLAIN, Epilogue, argument
from convgen.codegen.specs.geometry import FACTORS_OF, RESULT_OF
from convgen.codegen.specs.prologue import Prologue
from convgen.runtime.base import subclasses, torch_internals
from convgen.runtime.base.tensors import DTYPE_NAMES, Tensors, have_memory, in_layout, widened, without_autocast
from convgen.runtime.calls.checks import Facts, channels_moved, check_operands
from convgen.runtime.calls.dense import DenseCall
from convgen.runtime.torch_backend import convs, precision
from convgen.runtime.torch_backend.onnx_integers import IntegerConvs
from convgen.runtime.torch_backend.pointwise import TorchEpilogue

_OVERFLOWING = 2**17  # products of int8


class ConvCall(DenseCall):
    def _prepare(self, given: dict[str, Facts]) -> None:
        spec, last = self.spec, self.channel_axis != 1
        x = self.geometry.input_shape
        check_operands(spec, {name: facts[0] for name, facts in given.items()}, x, self.geometry.result_shape, last)
        prefix = channels_moved((*x[:2], spec.prefix, *x[3:]), last)
        if spec.prefix and "prefix" not in given:
            raise SpecError(f"prefix is None, but the spec declares one. Pass a tensor of shape {prefix}.")
        if "prefix" in given and given["prefix"][0] != prefix:
            shape = tuple(given["prefix"][0])
            raise SpecError(f"prefix has shape {shape}, but x is {channels_moved(x, last)}. Use {prefix}.")
        terms = math.prod(self.geometry.weight) // self.geometry.result_shape[1]
        if self.dtype == torch.int8 and terms >= _OVERFLOWING:
            raise SpecError(f"a sum of {terms} int8 products can pass int32's range. Split the input's channels.")
        self._weight_channels_last = is_channels_last(*given["weight"][:2])
        self.torch_passes = convs.TorchConvs(self.geometry)
        self._wider = precision.of_convolution(self.geometry, self.dtype, self.place)
        self._finish = _finisher(spec.epilogue)
        self._enter = spec.prologue and TorchEpilogue(spec.prologue)
        bare = not (spec.transposed or self._finish or self._enter or "prefix" in given or self._wider)
        self._operator = self.torch_passes.single_operator() if bare else None

    @property
    def torch_has_it(self) -> bool:
        return len(self.geometry.pads) <= precision.NATIVE_DIMS and not self.quantised

    def takes(self, pass_name: str, epilogue: Epilogue, prologue: Prologue | None, tensors: Tensors) -> bool:
        sizes = self.geometry
        own = {one.name: one.shape(sizes.shape_of(RESULT_OF[pass_name])) for one in epilogue.operands}
        own |= {one.name: one.shape(sizes.input_shape) for one in (prologue.operands if prologue else ())}
        shapes = {"x": sizes.x, "weight": sizes.weight, "y": sizes.y, **own}
        if "prefix" in tensors and "x" in tensors and sizes.prefix:
            shapes |= {"x": sizes.input_shape, "prefix": (*sizes.x[:2], sizes.prefix, *sizes.x[3:])}
        elif prologue and sizes.prefix:
            return False
        if self.quantised and (pass_name != self.own_name or epilogue.out_dtype is None):
            return False
        formulas, beside = own.keys() - {"bias"}, DTYPE_NAMES[self.dtype]
        return {*FACTORS_OF[pass_name], *own} <= tensors.keys() and all(
            (tensor.shape, tensor.device) == (shapes.get(name), self.place)
            and not tensor_types.remedy(
                argument(name) if name in formulas else name, DTYPE_NAMES.get(tensor.dtype), beside, epilogue.out_dtype
            )
            for name, tensor in tensors.items()
        )

    @property
    def is_one_operator(self) -> bool:
        return self._operator is not None

    def by_operator(self, tensors: Tensors) -> Tensor:
        assert self._operator is not None
        function, options = self._operator
        result = function(tensors["x"], tensors["weight"], tensors.get("bias"), *options)
        return result if not self.channels_last and result.is_contiguous() else self.laid_out(result)

    def on_torch(
        self, pass_name: str, tensors: Tensors, epilogue: Epilogue, with_extra: bool, prologue: Prologue | None = None
    ) -> tuple[Tensor, ...]:
        if self._operator and epilogue is self.spec.epilogue and pass_name == "forward":  # the commonest call
            return (self.by_operator(tensors),)
        if self.quantised:
            return self._widened(pass_name, tensors, epilogue)
        if prologue:
            tensors = tensors | {self.spec.input_name: self.entered(tensors)}
        dtype = tensors[FACTORS_OF[pass_name][0]].dtype
        # A result of another type is rounded once, from the sum.
        wider = self._wider or (torch.float32 if epilogue.out_dtype else None)
        if wider and dtype not in (wider, torch.float64) and not subclasses.must_see_call(map(type, tensors.values())):
            with without_autocast(self.place):
                wide = {name: widened(tensor, wider) for name, tensor in tensors.items()}
                return self._on_torch(pass_name, wide, epilogue, with_extra, dtype)
        return self._on_torch(pass_name, tensors, epilogue, with_extra, None)

    def _widened(self, pass_name: str, tensors: Tensors, epilogue: Epilogue) -> tuple[Tensor, ...]:
        """PyTorch has no convolution of 8 bits. Float64 holds any sum of int8, and rounding undoes what an FFT adds."""
        is_exact = self.dtype == torch.int8
        asked = torch.float64 if torch.float64 in (tensors["weight"].dtype, self._wider) else torch.float32
        passes, dtype = self.torch_passes, torch.float64 if is_exact else asked
        # The exporter's flag is the whole process's, so another thread may be here with tensors that need values.
        if is_exact and torch_internals.is_exporting_to_onnx() and not have_memory(tensors.values()):
            passes, dtype = IntegerConvs(self.geometry), torch.int8
        named = (name for name in ("x", "y", "weight", "prefix") if name in tensors)
        factors = joined({name: tensors[name].to(dtype) for name in named})
        convolve = passes.forward if pass_name == "forward" else passes.grad_input
        with without_autocast(self.place):
            total = convolve(factors[FACTORS_OF[pass_name][0]], factors["weight"], None)
            total = total.round() if is_exact and total.is_floating_point() else total
            total = total.to(torch.float64 if epilogue.out_dtype == "int32" else asked)
            operands = {one.name: tensors[one.name].to(total.dtype) for one in epilogue.operands}
            result, *totals = torch_epilogue(epilogue)(total, operands, False)
        return self.laid_out(result), *totals

    def entered(self, tensors: Tensors) -> Tensor:
        """The op's input, through the prologue."""
        value: Tensor = self._enter(tensors[self.spec.input_name], tensors, False)[0]
        return value

    def _on_torch(
        self, pass_name: str, tensors: Tensors, epilogue: Epilogue, with_extra: bool, dtype: torch.dtype | None
    ) -> tuple[Tensor, ...]:
        """`dtype` is that of the tensors before they were widened."""
        if "prefix" in tensors:
            tensors = joined(tensors)
        if pass_name == "grad_weight":
            y = tensors["y"]
            weight = in_layout(self.torch_passes.grad_weight(tensors["x"], y), self._weight_channels_last)
            results = [weight, y.sum([0, *range(2, y.ndim)])] if with_extra else [weight]
            return tuple(one.to(dtype) if dtype else one for one in results)
        convolve = self.torch_passes.forward if pass_name == "forward" else self.torch_passes.grad_input
        factors = (tensors[FACTORS_OF[pass_name][0]], tensors["weight"], tensors.get("bias"))
        if finish := self._finish if epilogue is self.spec.epilogue else _finisher(epilogue):
            results = finish(convolve(*factors), tensors, with_extra, dtype)
            return (*map(self.laid_out, results[: 1 + with_extra]), *results[1 + with_extra :])
        result = self.laid_out(convolve(*factors))
        return (result.to(dtype) if dtype else result,)

    def dense_problem(self, pass_name: str, dtype: str, tf32: bool) -> ConvProblem:
        return ConvProblem.dense(self.geometry, pass_name, dtype, self.is_channels_last(RESULT_OF[pass_name]), tf32)

    def is_channels_last(self, tensor: str) -> bool:
        return self._weight_channels_last if tensor == "weight" else self.channels_last


@lru_cache(maxsize=1024)
def _finisher(epilogue: Epilogue) -> TorchEpilogue | None:
    """For what is left once PyTorch's convolution has added the bias."""
    rest = replace(epilogue, bias=False)
    return None if rest == PLAIN else TorchEpilogue(rest)


torch_epilogue = lru_cache(maxsize=1024)(TorchEpilogue)


def joined(tensors: Tensors) -> Tensors:
    """With the prefix as a part of x, for what cannot read it where it lies."""
    if "prefix" not in tensors:
        return tensors
    rest = {name: tensor for name, tensor in tensors.items() if name != "prefix"}
    return rest | {"x": torch.cat([tensors["prefix"], tensors["x"]], 2)}
