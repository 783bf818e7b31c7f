"""MinkowskiEngine's convolutions, with its parameters' shapes and initialisation."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import values
from convgen.compat.minkowski.kernel import KernelGenerator
from convgen.compat.minkowski.tensor import SparseTensor
from convgen.compat.minkowski.windowed import Windowed
from convgen.runtime.base.untraced import untraced
from convgen.runtime.sparse.norm import normalising


class _Convolves(Windowed):
    op = "conv"
    in_channels: int
    out_channels: int
    kernel: nn.Parameter
    bias: nn.Parameter | None

    def _make_parameters(self, shape: tuple[int, ...], bias: bool) -> None:
        self.kernel = nn.Parameter(torch.empty(shape))
        self.register_parameter("bias", nn.Parameter(torch.empty(1, self.out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self, is_transpose: bool | None = None) -> None:
        transposed = self.is_transpose if is_transpose is None else is_transpose
        bound = 1 / math.sqrt(
            (self.out_channels if transposed else self.in_channels) * self.kernel_generator.kernel_volume
        )
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    @untraced
    def _convolve(self, input: Any, coordinates: Any, weight: Tensor, groups: int, *after: Any) -> SparseTensor:
        """`weight` is a view of the kernel in PyTorch's order, with its taps on one axis.

        `after` may be a batch norm and a residual or None, which a ReLU then follows.
        """
        op, bias = self._op(bias=self.bias is not None, groups=groups), self.bias
        try:
            key, sizes, found = self._prepare(op, input, coordinates, (*weight.shape[:2], *op.spec.kernel_size))
        except SpecError as error:
            raise SpecError(f"{type(self).__name__}: {error}") from None
        tensors = {"x": input.F, "weight": weight} | ({} if bias is None else {"bias": bias.flatten()})
        norm, skip = after or (None, None)
        result: SparseTensor
        if norm is None:
            result = input.on(key, op.run(sizes, found, tensors)[0])
        elif skip is None or (isinstance(skip, SparseTensor) and skip.is_at(input.coordinate_manager, key)):
            result = input.on(
                key, normalising(op, norm, None if skip is None else skip.F, True)(sizes, found, tensors)[0]
            )
        else:  # the sum is on the union of their sites
            total: SparseTensor = input.on(key, normalising(op, norm, None, False)(sizes, found, tensors)[0]) + skip
            result = total.with_features(total.F.relu())
        return result

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {super().extra_repr()}"


class MinkowskiConvolutionBase(_Convolves):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: Any = None,
        dimension: int | None = None,
        *,
        padding: Any = None,
    ) -> None:
        super().__init__(
            kernel_generator, padding, expand_coordinates, kernel_size, stride, dilation, dimension=dimension
        )
        self.in_channels = _channels("in_channels", in_channels)
        self.out_channels = _channels("out_channels", out_channels)
        self.convolution_mode, volume = convolution_mode, self.kernel_generator.kernel_volume
        self.use_mm = volume == 1 and max(self.kernel_generator.kernel_stride) == 1
        self._make_parameters((volume, self.in_channels, self.out_channels)[self.use_mm :], bias)

    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        if self.use_mm and coordinates is None and self.padding is None and isinstance(input, SparseTensor):
            if input.shape[1] != self.in_channels:
                raise SpecError(
                    f"{type(self).__name__}: the input has {input.shape[1]} channels. Give it {self.in_channels}."
                )
            return input.with_features(
                nn.functional.linear(input.F, self.kernel.T, None if self.bias is None else self.bias.flatten())
            )
        return self._convolve(input, coordinates, self._weight(), 1)

    def with_norm(self, input: SparseTensor, norm: nn.BatchNorm1d, residual: Any) -> SparseTensor:
        """relu(norm(self(input)) + residual), in fewer passes."""
        result: SparseTensor = self._convolve(input, None, self._weight(), 1, norm, residual)
        return result

    def _weight(self) -> Tensor:
        return (self.kernel[None] if self.use_mm else self.kernel).permute(
            (1, 2, 0) if self.is_transpose else (2, 1, 0)
        )


# These three are siblings, since programs pick the layers to initialise by `isinstance`.


class MinkowskiConvolution(MinkowskiConvolutionBase):
    pass


class MinkowskiConvolutionTranspose(MinkowskiConvolutionBase):
    op, is_transpose = "conv_transpose", True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    op, is_transpose = "conv_transpose", True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: Any = None,
        dimension: int | None = None,
        *,
        padding: Any = None,
    ) -> None:
        window = (kernel_size, stride, dilation, bias, kernel_generator, padding is None)
        super().__init__(in_channels, out_channels, *window, convolution_mode, dimension, padding=padding)


class MinkowskiChannelwiseConvolution(_Convolves):
    def __init__(
        self,
        in_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
        *,
        padding: Any = None,
    ) -> None:
        super().__init__(kernel_generator, padding, False, kernel_size, stride, dilation, dimension=dimension)
        self.in_channels = self.out_channels = _channels("in_channels", in_channels)
        self._make_parameters((self.kernel_generator.kernel_volume, self.in_channels), bias)

    def forward(self, input: SparseTensor, coords: Any = None) -> SparseTensor:
        return self._convolve(input, coords, self.kernel.T[:, None], self.in_channels)


def _channels(key: str, count: Any) -> int:
    return values.integer(key, count, most=values.MAX_CHANNELS)
