"""What spconv's convolutions and pools share: a window, and the rules of an `indice_key`."""

from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import values
from convgen.compat.spconv.core import ConvAlgo
from convgen.compat.spconv.pytorch.core import IndiceData, SparseConvTensor, expand_nd
from convgen.compat.spconv.pytorch.modules import SparseModule
from convgen.compat.spconv.pytorch.placement import Placement, Rows
from convgen.runtime.sparse.tensor import SparseTensor

COUNTER = "max_num_voxels_during_training"


class Windowed(SparseModule):
    subm = transposed = False

    def _set_window(self, ndim: int, size: Any, stride: Any, padding: Any, dilation: Any) -> None:
        self.ndim = values.integer("ndim", ndim, most=values.MAX_DIMS)
        self.kernel_size, self.stride = expand_nd(ndim, size, "kernel_size", 1), expand_nd(ndim, stride, "stride", 1)
        self.padding, self.dilation = expand_nd(ndim, padding, "padding"), expand_nd(ndim, dilation, "dilation", 1)

    def _set_key(self, indice_key: Any, algo: Any, record_voxel_count: bool) -> None:
        if not isinstance(algo, ConvAlgo | None):
            raise SpecError(f"algo = {values.show(algo)} is not allowed. Use a ConvAlgo, or None.")
        self.indice_key, self.algo, self.record_voxel_count = indice_key, algo or ConvAlgo.Native, record_voxel_count
        if record_voxel_count:
            self.register_buffer(COUNTER, torch.zeros(1, dtype=torch.int32))

    def get_max_num_voxels(self) -> Tensor | None:
        return getattr(self, COUNTER, None)

    def _check_input(self, input: Any) -> None:
        if not isinstance(input, SparseConvTensor):
            raise SpecError(f"the input is a {type(input).__name__}. Pass a SparseConvTensor.")
        if len(input.spatial_shape) != self.ndim:
            raise SpecError(f"the input has {len(input.spatial_shape)} spatial axes. Give it {self.ndim}.")

    def _check_key_is_new(self, input: SparseConvTensor) -> None:
        if input.find_indice_pair(self.indice_key) is not None:
            raise SpecError(
                f"indice_key = {self.indice_key!r} is taken, and only submanifold layers can share one. Use another."
            )

    def _result(self, input: SparseConvTensor, rows: Rows, made: SparseTensor, features: Tensor) -> SparseConvTensor:
        """Of a layer with a new key or none. `rows` are the input's."""
        result, source = input.replace_feature(features), input.placement.lasting(rows)
        own = rows if self.subm else Rows(made.sites)
        result.placement, result.spatial_shape = source if self.subm else Placement(rows=own), list(made.spatial_shape)
        if self.indice_key is not None:
            window = (self.kernel_size, self.stride, self.padding, self.dilation, self.subm, self.transposed)
            shapes = (list(input.spatial_shape), list(result.spatial_shape))
            entry = IndiceData(*window, *shapes, source, result.placement, rows, own)
            result.indice_dict = input.indice_dict | {self.indice_key: entry}
        if self.record_voxel_count and not self.subm:
            getattr(self, COUNTER).clamp_(min=len(features))
        return result

    def extra_repr(self) -> str:
        shown = {"kernel_size": self.kernel_size, "stride": self.stride, "padding": self.padding}
        shown |= {"dilation": self.dilation, "indice_key": self.indice_key}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())


def native(input: SparseConvTensor, rows: Rows, features: Tensor, shape: list[int] | None = None) -> SparseTensor:
    """With a row of features for each distinct site."""
    return SparseTensor.on(features, rows.sites, tuple(shape or input.spatial_shape), input.batch_size)
