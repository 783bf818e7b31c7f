"""MinkowskiEngine's convolutions and pools: its rules choose the sites and the window, and convgen's ops run them."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from convgen.codegen import values
from convgen.codegen.errors import SpecError, blame
from convgen.codegen.geometry import Geometry
from convgen.codegen.window import Axis
from convgen.compat.minkowski.coordinates import CoordinateMapKey, Map, scaled
from convgen.compat.minkowski.enums import RegionType
from convgen.compat.minkowski.kernel import KernelGenerator
from convgen.compat.minkowski.tensor import SparseTensor
from convgen.runtime.graphs import untraced
from convgen.runtime.sparse import table
from convgen.runtime.sparse.op import SparseOp, placed_axes
from convgen.runtime.sparse.table import Table
from convgen.runtime.sparse.tensor import check_within
from convgen.sparse.functions import op_for

_FLT_MAX = torch.finfo(torch.float32).max
_ops: dict[tuple[Any, ...], SparseOp] = {}  # not on the layers, which are pickled. A program has few kinds of layer


class MinkowskiModuleBase(nn.Module):
    pass


class _Windowed(MinkowskiModuleBase):
    """With `padding`, which MinkowskiEngine lacks, the result has the dense op's shape and the window's sites."""

    op: ClassVar[str]
    is_transpose: ClassVar[bool] = False

    def __init__(self, given: KernelGenerator | None, padding: Any, expand: bool, *window: Any, dimension: Any) -> None:
        super().__init__()
        with blame(type(self).__name__):
            size, stride, dilation = window
            self.kernel_generator = given or KernelGenerator(
                size, stride, dilation, self.is_transpose, dimension=dimension
            )
            self.dimension, self.padding = self.kernel_generator.dimension, padding
            self.expand_coordinates = expand or self.kernel_generator.expand_coordinates
            if padding is not None and self.expand_coordinates:
                raise SpecError("padding gives every site that a window reaches. Leave out expand_coordinates.")
            self._op()

    def _op(self, **keys: Any) -> SparseOp:
        kernel = self.kernel_generator
        window = (kernel.kernel_size, kernel.kernel_stride, kernel.kernel_dilation)
        key = (self.op, *map(tuple, window), repr(self.padding), self.expand_coordinates, *keys.values())
        if key not in _ops:
            _ops[key] = self._new_op(**keys)
        return _ops[key]

    def _new_op(self, **keys: Any) -> SparseOp:
        axes = self.kernel_generator.axes(self.op.endswith("pool") and self.padding is None)
        window = {
            "kernel_size": [a.size for a in axes],
            "stride": [a.stride for a in axes],
            "dilation": [a.dilation for a in axes],
        }
        own = [(axis.before, axis.extent - 1 - (axis.before or 0)) for axis in axes]
        stays = self.padding is None and not self.expand_coordinates and max(self.kernel_generator.kernel_stride) == 1
        keys |= {"padding": own if self.padding is None else self.padding, "sites": "input" if stays else "window"}
        return op_for(self.op, dims=self.dimension, **window, **keys)

    def _prepare(
        self, op: SparseOp, input: Any, coordinates: Any, weight: tuple[int, ...] | None
    ) -> tuple[CoordinateMapKey, Geometry, Table]:
        """The result's key, the sizes for `op`, and the table. Transposed, the table leads from the result."""
        if not isinstance(input, SparseTensor) or self.dimension != input.D:
            found = f"has {input.D} spatial axes" if isinstance(input, SparseTensor) else f"is a {type(input).__name__}"
            raise SpecError(f"the input {found}. Pass a SparseTensor with dimension = {self.dimension}.")
        if coordinates is not None:
            return self._prepare_anew(op, input, coordinates, weight)
        key = (
            op,
            self.is_transpose,
            self.expand_coordinates,
            self.kernel_generator.region_type,
            input.coordinate_map_key,
            input.shape[1],
            weight,
        )
        known = input.coordinate_manager.prepared
        if key not in known:
            known[key] = self._prepare_anew(op, input, None, weight)
        prepared: tuple[CoordinateMapKey, Geometry, Table] = known[key]
        return prepared

    def _prepare_anew(
        self, op: SparseOp, input: SparseTensor, coordinates: Any, weight: tuple[int, ...] | None
    ) -> tuple[CoordinateMapKey, Geometry, Table]:
        source, stride = input.map, self._result_stride(input)
        batch, *shape = self._shape(input, op)
        sizes = op.sizes((batch, input.shape[1], *shape), weight)
        axes = placed_axes(sizes)
        if self.padding is None:
            key = (
                self._key_by_the_rules(input, axes, stride)
                if coordinates is None
                else _given_key(input, coordinates, stride)
            )
        else:
            manager, shape = input.coordinate_manager, [batch, *sizes.result_shape[2:]]
            if coordinates is None:
                sites = self.kernel_generator.reached(source.sites, axes, self.is_transpose, sizes.result_shape[2:])
            else:  # as on the way up a U-Net, where the given tensor knows its size better
                given = manager[_given_key(input, coordinates, stride)]
                sites, shape = given.sites, list(given.shape or shape)
            key = manager.register(
                Map(sites, tuple(shape) if len(source.sites) or source.shape else None, padded=True), stride, "padded"
            )
        x, y = (source.sites, input.coordinate_manager[key].sites)[:: -1 if self.is_transpose else 1]
        return key, sizes, table.between(x, y, axes, self.kernel_generator.taps)

    def _result_stride(self, input: SparseTensor) -> tuple[int, ...]:
        own, steps = tuple(input.tensor_stride), tuple(self.kernel_generator.kernel_stride)
        if not self.is_transpose:
            return scaled(own, steps)
        if any(unit % step for unit, step in zip(own, steps, strict=True)):
            raise SpecError(f"stride {list(steps)} does not divide the tensor stride, {list(own)}. Downsample first.")
        return tuple(unit // step for unit, step in zip(own, steps, strict=True))

    def _shape(self, input: SparseTensor, op: SparseOp) -> tuple[int, ...]:
        """The batch's and the spatial sizes."""
        sites, known = input.map.sites, input.map.shape
        if self.padding is not None and (known or len(sites)):
            shape = known or sites.derived("extent", lambda: tuple((sites.cells.amax(1) + 1).tolist()))
            check_within(sites, shape)
            return shape
        # These coordinates have no bounds, so the shape serves only checks and traces. It is rounded, to repeat.
        axes = zip(sites.box.sizes[1:], op.spec.window.axes, strict=True)
        rounded = (
            min(1 << size.bit_length(), values.MAX_EXTENT // (4 * axis.stride)) + axis.extent for size, axis in axes
        )
        return (sites.box.high[0] + 1, *rounded)

    def _key_by_the_rules(
        self, input: SparseTensor, axes: tuple[Axis, ...], stride: tuple[int, ...]
    ) -> CoordinateMapKey:
        manager = input.coordinate_manager
        if not (self.is_transpose or self.expand_coordinates):
            return manager.stride(input.coordinate_map_key, self.kernel_generator.kernel_stride)
        if not self.expand_coordinates and CoordinateMapKey(stride) in manager:
            return CoordinateMapKey(stride)
        if not self.is_transpose:  # it adds the offsets, where the window's own reach would subtract them
            axes = tuple(replace(axis, before=axis.extent - 1 - (axis.before or 0)) for axis in axes)
        return manager.register(
            Map(self.kernel_generator.reached(input.map.sites, axes, self.is_transpose, None)), stride
        )

    def extra_repr(self) -> str:
        kernel = self.kernel_generator
        shown = f"kernel_size={kernel.kernel_size}, stride={kernel.kernel_stride}, dilation={kernel.kernel_dilation}"
        shown += "" if kernel.region_type is RegionType.HYPER_CUBE else f", region_type={kernel.region_type}"
        return shown if self.padding is None else f"{shown}, padding={self.padding!r}"


def _given_key(input: SparseTensor, coordinates: Any, stride: tuple[int, ...]) -> CoordinateMapKey:
    manager = input.coordinate_manager
    if isinstance(coordinates, SparseTensor):
        coordinates = coordinates.coordinate_map_key if coordinates.coordinate_manager is manager else coordinates.C
    if not isinstance(coordinates, CoordinateMapKey):
        coordinates = coordinates.to(input.device) if isinstance(coordinates, Tensor) else coordinates
        coordinates, _ = manager.insert_and_map(coordinates, stride, "given")
    if coordinates.tensor_stride != stride:
        raise SpecError(
            f"the coordinates have tensor stride {coordinates.get_tensor_stride()}, but the result has "
            f"{list(stride)}. Pass those of that level."
        )
    key: CoordinateMapKey = coordinates
    return key


class _Convolves(_Windowed):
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
    def _convolve(self, input: Any, coordinates: Any, weight: Tensor, groups: int) -> SparseTensor:
        """`weight` is a view of the kernel in PyTorch's order, with its taps on one axis."""
        op = self._op(bias=self.bias is not None, groups=groups)
        with blame(type(self).__name__):
            key, sizes, found = self._prepare(op, input, coordinates, (*weight.shape[:2], *op.spec.kernel_size))
        tensors = {"x": input.F, "weight": weight} | ({} if self.bias is None else {"bias": self.bias.flatten()})
        result: SparseTensor = input.on(key, op.run(sizes, found, tensors)[0])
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
        self.in_channels, self.out_channels = (
            _channels("in_channels", in_channels),
            _channels("out_channels", out_channels),
        )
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
                nn.functional.linear(input.F, self.kernel.T, None if self.bias is None else self.bias[0])
            )
        kernel = self.kernel[None] if self.use_mm else self.kernel
        return self._convolve(input, coordinates, kernel.permute((1, 2, 0) if self.is_transpose else (2, 1, 0)), 1)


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


class _Pools(_Windowed):
    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
        *,
        padding: Any = None,
        expand_coordinates: bool = False,
    ) -> None:
        super().__init__(
            kernel_generator, padding, expand_coordinates, kernel_size, stride, dilation, dimension=dimension
        )

    @untraced
    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        op = self._op()
        with blame(type(self).__name__):
            key, sizes, found = self._prepare(op, input, coordinates, None)
        (features,) = op.run(sizes, found.reversed() if self.is_transpose else found, {"x": input.F})
        if self.op == "max_pool" and (coordinates is not None or not self._fills_every_window()):
            features = features.masked_fill(
                found.present()[:, None] == 0, -min(_FLT_MAX, torch.finfo(features.dtype).max)
            )
        return input.on(key, features)

    def _fills_every_window(self) -> bool:
        return self.padding is not None or (
            max(self.kernel_generator.kernel_stride) == 1 and not self.expand_coordinates
        )


class MinkowskiMaxPooling(_Pools):
    op = "max_pool"


class MinkowskiAvgPooling(_Pools):
    op = "avg_pool"


class MinkowskiSumPooling(_Pools):
    op = "sum_pool"


class MinkowskiPoolingTranspose(_Pools):
    """Each site gets the sum of the coarse ones whose windows hold it."""

    op, is_transpose = "sum_pool", True

    def __init__(
        self,
        kernel_size: Any,
        stride: Any,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        super().__init__(
            kernel_size, stride, dilation, kernel_generator, dimension, expand_coordinates=expand_coordinates
        )
