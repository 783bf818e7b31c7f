"""What MinkowskiEngine's convolutions and pools share: its rules choose the sites, and convgen's ops run on them."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs import values
from convgen.codegen.specs.geometry import Geometry
from convgen.codegen.specs.window import Axis
from convgen.compat.minkowski import maps
from convgen.compat.minkowski.coordinates import CoordinateMapKey
from convgen.compat.minkowski.enums import RegionType
from convgen.compat.minkowski.kernel import KernelGenerator
from convgen.compat.minkowski.maps import Map, scaled
from convgen.compat.minkowski.tensor import SparseTensor
from convgen.runtime.base.memo import Memo, key_of
from convgen.runtime.sparse.op import SparseOp, placed_axes
from convgen.runtime.sparse.table import Table
from convgen.runtime.sparse.tensor import check_within
from convgen.sparse.functions import op_for

# It spares each call the translation of its layer's window. Not on the layers, which are pickled.
_ops: Memo[tuple[Any, ...], SparseOp] = Memo(1024)


class MinkowskiModuleBase(nn.Module):
    pass


class Windowed(MinkowskiModuleBase):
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
        padding = key_of(self.padding)
        key = (self.op, *map(tuple, window), padding, self.expand_coordinates, *keys.values())
        return (None if padding is None else _ops.get(key)) or _ops.keep(key, self._new_op(**keys))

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
            given = None if coordinates is None else manager[_given_key(input, coordinates, stride)]
            if source.off_grid or (given and given.off_grid):
                raise SpecError("padding needs a grid, but some coordinates are no multiples of the tensor stride.")
            if given is None:
                sites = self.kernel_generator.reached(source.sites, axes, self.is_transpose, sizes.result_shape[2:])
            else:  # as on the way up a U-Net, where the given tensor knows its size better
                sites, shape = given.sites, list(given.shape or shape)
            key = manager.register(
                Map(sites, tuple(shape) if len(source.sites) or source.shape else None, padded=True), stride, "padded"
            )
        ends = [(source, input.coordinate_map_key.tensor_stride), (input.coordinate_manager[key], stride)]
        fine, coarse = ends[:: -1 if self.is_transpose else 1]
        return key, sizes, maps.between(fine, coarse, self.kernel_generator, axes, self.op.endswith("pool"))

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
        if off_grid := input.map.off_grid:  # what a transposed layer makes is then off its grid too
            axes = (
                maps.in_cells(axes, stride)
                if self.is_transpose
                else maps.in_cells(axes, tuple(input.tensor_stride), stride)
            )
        sites = self.kernel_generator.reached(input.map.sites, axes, self.is_transpose, None)
        return manager.register(Map(sites, off_grid=off_grid and self.is_transpose and max(stride) > 1), stride)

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
