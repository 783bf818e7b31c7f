"""spconv's convolutions. A weight is (out, *kernel, in) in all four kinds."""

import math
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs import values
from convgen.compat.spconv.core import ConvAlgo
from convgen.compat.spconv.pytorch.core import IndiceData, SparseConvTensor, expand_nd
from convgen.compat.spconv.pytorch.modules import SparseBatchNorm
from convgen.compat.spconv.pytorch.placement import Placement, Rows
from convgen.compat.spconv.pytorch.windowed import Windowed, native
from convgen.runtime.base.untraced import untraced
from convgen.runtime.sparse.norm import apart, are_plain, normalising
from convgen.runtime.sparse.tensor import SparseTensor
from convgen.sparse import functions
from convgen.sparse.global_pools import reduce_rows


class SparseConvolution(Windowed):
    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Any = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,  # noqa: ARG002 - it chose among spconv's implementations
        name: str | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name)
        with blame(type(self).__name__):
            self._set_window(ndim, kernel_size, stride, padding, dilation)
            self._set_key(indice_key, algo, record_voxel_count and not (subm or inverse))
            self.output_padding = expand_nd(ndim, output_padding, "output_padding")
            self.in_channels = values.integer("in_channels", in_channels, most=values.MAX_CHANNELS)
            self.out_channels = values.integer("out_channels", out_channels, most=values.MAX_CHANNELS)
            self.conv1x1 = max(self.kernel_size) == 1 and (subm or max(self.stride) == 1)
            if groups != 1:
                raise SpecError(f"groups = {values.show(groups)} is not allowed. Use 1, or convgen.sparse.nn.Conv.")
            if self.conv1x1 and not subm and any(self.padding):
                raise SpecError("a layer of one tap with no stride keeps its rows, so it cannot pad. Use padding = 0.")
        self.groups, self.fp32_accum = 1, fp32_accum
        self.subm, self.transposed, self.inverse = subm, transposed, inverse
        empty = partial(torch.empty, device=device, dtype=dtype)
        self.weight = nn.Parameter(empty(self.out_channels, *self.kernel_size, self.in_channels))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(empty(self.out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight.view(self.out_channels, -1), a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(self.weight[0].numel())
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: SparseConvTensor, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        """`add_input`'s rows are added to the result's."""
        return self._run(input, add_input, None)

    def can_take_in(self, norm: nn.Module) -> bool:
        """Whether `with_norm` may stand for calling the two."""
        return not self.conv1x1 and are_plain((self, _KINDS), (norm, (nn.BatchNorm1d, SparseBatchNorm)))

    def with_norm(self, input: SparseConvTensor, norm: nn.BatchNorm1d, relu: bool) -> SparseConvTensor:
        return self._run(input, None, (norm, relu))

    @untraced
    def _run(self, input: Any, other: Any, after: tuple[nn.BatchNorm1d, bool] | None) -> SparseConvTensor:
        try:
            self._check_input(input)
            if input.features.shape[1] != self.in_channels:
                raise SpecError(f"the input has {input.features.shape[1]} channels. Give it {self.in_channels}.")
            entry = input.find_indice_pair(self.indice_key)
            if self.conv1x1 and not (self.inverse and entry):
                return self._one_tap(input)
            result = (self._submanifold if self.subm else self._inverse if self.inverse else self._window)(
                input, entry, after
            )
            return result if other is None else result + other
        except SpecError as error:
            raise SpecError(f"{type(self).__name__}: {error}") from None

    def _one_tap(self, input: SparseConvTensor) -> SparseConvTensor:
        input.check_count()
        return input.replace_feature(F.linear(input.features, self._matrix().T, self.bias))

    def _matrix(self) -> Tensor:
        """spconv reads the memory of a weight of one tap as (in, out), and checkpoints were trained so."""
        return self.weight.reshape(self.in_channels, self.out_channels)

    def _submanifold(self, input: SparseConvTensor, entry: IndiceData | None, after: Any) -> SparseConvTensor:
        rows = input.checked_rows() if entry is None else self._shared_rows(input, entry)
        if not all(size % 2 for size in self.kernel_size):
            raise SpecError(f"kernel_size = {self.kernel_size} has no centre. Use odd sizes.")
        features, weight, window = input.features, self.weight.movedim(-1, 1), (1, "same", self.dilation)
        if rows.firsts is None:
            made = self._convolve("conv", native(input, rows, features), weight, "input", window, after)
            features = made.features
        else:  # the centre reads each copy itself, and the other taps a site's first
            centre: Any = (..., *(size // 2 for size in self.kernel_size))
            around = weight.clone()
            around[centre] = 0
            made = self._convolve("conv", native(input, rows, features[rows.firsts]), around, "input", window, None)
            features = _normalised(rows.spread(made.features) + F.linear(features, weight[centre]), after)
        return self._result(input, rows, made, features) if entry is None else input.replace_feature(features)

    def _shared_rows(self, input: SparseConvTensor, entry: IndiceData) -> Rows:
        own = (self.kernel_size, self.dilation, [*input.spatial_shape], input.features.shape[0])
        made = (entry.ksize, entry.dilation, entry.spatial_shape, entry.rows.length)
        if not entry.is_subm:
            raise SpecError(f"indice_key = {self.indice_key!r} is that of a layer that changed the sites. Use another.")
        if own != made:
            self._refuse_key(("kernel_size", "dilation", "spatial_shape", "a count of rows"), made, own)
        input.check_count()
        return entry.rows

    def _refuse_key(self, names: tuple[str, ...], made: tuple[Any, ...], own: tuple[Any, ...]) -> None:
        name, old, new = next(one for one in zip(names, made, own, strict=True) if one[1] != one[2])
        remedy = "Pass what came of that layer, with its kernel_size" if self.inverse else "Use another key"
        raise SpecError(f"indice_key = {self.indice_key!r} was made with {name} of {old}, not {new}. {remedy}.")

    def _window(self, input: SparseConvTensor, _entry: IndiceData | None, after: Any) -> SparseConvTensor:
        self._check_key_is_new(input)
        rows, window = input.checked_rows(), (self.stride, self.padding, self.dilation)
        x, weight = native(input, rows, _summed(rows, input.features)), self.weight.movedim(-1, 1)
        if self.transposed:
            more = (self.output_padding, None)
            made = self._convolve("conv_transpose", x, weight.transpose(0, 1), "window", window, after, more)
        else:
            made = self._convolve("conv", x, weight, "window", window, after)
        return self._result(input, rows, made, made.features)

    def _inverse(self, input: SparseConvTensor, entry: IndiceData | None, after: Any) -> SparseConvTensor:
        if entry is None or entry.is_subm:
            known = [key for key, one in input.indice_dict.items() if not one.is_subm]
            raise SpecError(
                f"no layer that changed the input's sites had indice_key = {self.indice_key!r}. "
                f"Give that layer and this one the same key. The input has {known or 'none'}."
            )
        own = (self.kernel_size, [*input.spatial_shape], input.features.shape[0])
        if own != (made := (entry.ksize, entry.out_spatial_shape, entry.out_rows.length)):
            self._refuse_key(("kernel_size", "a result's spatial_shape", "a result's count of rows"), made, own)
        input.check_count()
        rows, window = entry.rows, (entry.stride, entry.padding, entry.dilation)
        x, wanted = (
            native(input, entry.out_rows, input.features),
            native(input, rows, input.features, entry.spatial_shape),
        )
        weight = self._matrix()[(..., *[None] * self.ndim)] if self.conv1x1 else self.weight.movedim(-1, 0)
        fused = after if rows.inverse is None else None
        if entry.transposed:
            features = self._convolve("conv", x, weight.transpose(0, 1), wanted, window, fused).features
        else:
            features = self._convolve("conv_transpose", x, weight, wanted, window, fused, (0, None)).features
        result = input.replace_feature(features if fused else _normalised(rows.spread(features), after))
        result.placement = entry.source if entry.source.has(rows) else Placement(rows=rows)
        result.spatial_shape = list(entry.spatial_shape)
        return result

    def _convolve(
        self, op: str, x: SparseTensor, weight: Tensor, sites: Any, window: Any, after: Any, more: Any = ()
    ) -> SparseTensor:
        around = after and partial(normalising, norm=after[0], skip=None, relu=after[1], if_rows=_needs_rows(after[0]))
        keys = (*window, 1, False, None, None, None, *more)
        made: SparseTensor = functions.convolve(op, x, weight, self.bias, None, sites, keys, None, around)
        return made

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}, bias={self.bias is not None}"


def _summed(rows: Rows, features: Tensor) -> Tensor:
    """Every copy of a site counts in a window."""
    return features if rows.inverse is None else reduce_rows("sum", features, rows.inverse, len(rows.sites))


def _normalised(features: Tensor, after: tuple[nn.BatchNorm1d, bool] | None) -> Tensor:
    return features if after is None else apart(features, after[0], None, after[1], _needs_rows(after[0]))


def _needs_rows(norm: nn.BatchNorm1d) -> bool:
    """A `SparseSequential` skips PyTorch's own layers where there are no rows."""
    return type(norm) is not SparseBatchNorm


class _Window(SparseConvolution):
    dims: ClassVar[int]
    transposes: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,  # noqa: ARG002 - it chose among spconv's implementations
        name: str | None = None,
    ) -> None:
        layer = (self.dims, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        kind = (False, 0, self.transposes, False)
        super().__init__(*layer, *kind, indice_key, algo, fp32_accum, record_voxel_count, name=name)


class _Submanifold(SparseConvolution):
    """It keeps the sites and centres its window on each, whatever the stride and the padding say."""

    dims: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,  # noqa: ARG002 - it chose among spconv's implementations
        name: str | None = None,
    ) -> None:
        layer = (self.dims, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        super().__init__(*layer, subm=True, indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, name=name)


class _Inverse(SparseConvolution):
    """It returns to the sites that entered its key's layer, through that layer's window."""

    dims: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        indice_key: Any,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,  # noqa: ARG002 - it chose among spconv's implementations
        name: str | None = None,
    ) -> None:
        keys = {"indice_key": indice_key, "algo": algo, "fp32_accum": fp32_accum, "name": name}
        super().__init__(self.dims, in_channels, out_channels, kernel_size, bias=bias, inverse=True, **keys)


# The kinds are siblings, since programs pick the layers to initialise by `isinstance`.


class SubMConv1d(_Submanifold):
    dims = 1


class SubMConv2d(_Submanifold):
    dims = 2


class SubMConv3d(_Submanifold):
    dims = 3


class SubMConv4d(_Submanifold):
    dims = 4


class SparseConv1d(_Window):
    dims = 1


class SparseConv2d(_Window):
    dims = 2


class SparseConv3d(_Window):
    dims = 3


class SparseConv4d(_Window):
    dims = 4


class SparseConvTranspose1d(_Window):
    dims, transposes = 1, True


class SparseConvTranspose2d(_Window):
    dims, transposes = 2, True


class SparseConvTranspose3d(_Window):
    dims, transposes = 3, True


class SparseConvTranspose4d(_Window):
    dims, transposes = 4, True


class SparseInverseConv1d(_Inverse):
    dims = 1


class SparseInverseConv2d(_Inverse):
    dims = 2


class SparseInverseConv3d(_Inverse):
    dims = 3


class SparseInverseConv4d(_Inverse):
    dims = 4


_KINDS = (SparseConvolution, *(kind for base in (_Window, _Submanifold, _Inverse) for kind in base.__subclasses__()))
