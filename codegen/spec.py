"""A spec: everything about an op that is known before it is called, checked once and frozen."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, InitVar, dataclass, field, fields
from functools import cached_property, partial
from typing import Any

from convgen.codegen import geometry, padding, sparse, values
from convgen.codegen.epilogue import Activation, Epilogue, read_activation
from convgen.codegen.errors import SpecError, blame
from convgen.codegen.pooling import Pool
from convgen.codegen.window import Axis, Window, extent

_COMMON = ("op", "dims", "in_channels", "dtype", "layout", "shapes")
_WINDOW = ("kernel_size", "stride", "padding", "dilation")
_CONV = (*_WINDOW, "groups", "flip", "bias", "residual", "activation", "out_channels", "weight_layout")
_POOL = (*_WINDOW, "ceil_mode")
KEYS = {
    op: (*_COMMON, *keys)
    for op, keys in {
        "conv": (*_CONV, "padding_mode", "prefix"),
        "conv_transpose": (*_CONV, "output_padding", "output_size"),
        "max_pool": (*_POOL, "return_indices"),
        "min_pool": (*_POOL, "return_indices"),
        "avg_pool": (*_POOL, "count_include_pad", "divisor_override"),
        "sum_pool": _POOL,
        "lp_pool": (*_POOL, "p"),
        "adaptive_avg_pool": ("output_size",),
        "adaptive_max_pool": ("output_size", "return_indices"),
        "max_unpool": ("output_size",),
    }.items()
}
DENSE_OPS = tuple(KEYS)
KEYS |= {
    f"sparse_{op}": (*(key for key in KEYS[op] if key not in ("layout", "padding_mode", "prefix")), "sites", "rows")
    for op in DENSE_OPS
    if "kernel_size" in KEYS[op]
}
OPS = tuple(KEYS)
SITES = ("window", "input", "given")
LAYOUTS = ("channels_first", "channels_last")
MAX_SHAPES = 256


@dataclass(frozen=True)
class Spec:
    """One op, with the keys of a spec file's table (docs/specs.md).

    Values are given as in a file or a call, and stored in one form: a tuple with an entry per spatial axis, a
    (before, after) pair for numeric padding, lower-case words. Equal specs therefore compare equal.
    """

    op: str = "conv"
    _: KW_ONLY
    dims: Any = None
    kernel_size: Any = None
    stride: Any = None  # 1, or for a pool its kernel_size
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1
    padding_mode: Any = "zeros"
    output_padding: Any = 0
    output_size: Any = None
    flip: bool = False
    bias: bool = False
    residual: bool = False
    prefix: int = 0  # its cells; true is all of the first axis's padding before
    activation: Any = None
    ceil_mode: bool = False
    return_indices: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None
    p: float = 2.0
    in_channels: int | None = None
    out_channels: int | None = None
    dtype: Any = None
    layout: str | None = None
    weight_layout: str | None = None  # where it differs from the input's
    sites: str = "window"
    shapes: Any = ()
    rows: int | None = None  # the sites of each shape
    name: str | None = None
    source: str | None = field(default=None, compare=False, repr=False)  # the file that it came from
    _channel_axis: InitVar[int] = 1  # of the call that it describes, so that messages number axes as the caller does

    def __post_init__(self, _channel_axis: int) -> None:
        with blame(self.subject):
            self._read_window(_channel_axis)
            self._read_options()
            self._read_channels()
            self._read_shapes()
            # Only now is every value of a type that can be compared and shown.
            self._check_keys()
            self._check_padding()
            self._check_sizes()

    @property
    def subject(self) -> str:
        """How a message names this op."""
        if self.name is None:
            return self.op if isinstance(self.op, str) and self.op in OPS else "spec"
        shown = f'"{self.name}"' if str(self.name).isidentifier() else values.show(self.name)
        return f"{self.source}, op {shown}" if self.source else f"op {shown}"

    @property
    def transposed(self) -> bool:
        return self.dense_op == "conv_transpose"

    @property
    def sparse(self) -> bool:
        return self.op.startswith("sparse_")

    @property
    def dense_op(self) -> str:
        return self.op.removeprefix("sparse_")

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.bias, self.residual, self.activation)

    @property
    def sums_bias_with_weight(self) -> bool:
        """Whether the weight-gradient pass has the bias's gradient as the sum of its own y."""
        return self.bias and self.activation is None and self.op == "conv"

    @cached_property
    def pool(self) -> Pool | None:
        """None for a convolution."""
        if self.dense_op.startswith("conv"):
            return None
        adaptive, kind = self.op.startswith("adaptive"), self.dense_op.removeprefix("adaptive_").partition("_")[0]
        if self.op == "max_unpool" or kind in ("max", "min"):
            return Pool("unpool" if self.op == "max_unpool" else kind, adaptive, returns_indices=self.return_indices)
        if kind == "sum" or self.op == "sparse_lp_pool" or self.divisor_override:
            return Pool("sum", divisor=self.divisor_override or 1)
        if adaptive or self.sparse or (not self.count_include_pad and any(axis.padded for axis in self.window.axes)):
            return Pool("sum", adaptive, "real")
        return Pool("sum", divisor="padded" if self.ceil_mode else self.window.taps)

    @property
    def passes(self) -> tuple[str, ...]:
        return geometry.PASSES[:2] if self.pool else geometry.PASSES

    @cached_property
    def window(self) -> Window:
        """The window of the convolution that this op is, or is the transpose of."""
        return Window(tuple(map(self._axis, range(self.dims))), self.flip and math.prod(self.kernel_size or ()) > 1)

    @property
    def weight_shape(self) -> tuple[int, ...] | None:
        if self.pool or self.in_channels is None or self.out_channels is None:
            return None
        return geometry.weight_shape(self, self.in_channels, self.out_channels)

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The result's shape for an input of (batch, channels, *spatial)."""
        with blame(self.subject):
            return geometry.resolve(self, tuple(shape)).result_shape

    def table(self) -> dict[str, Any]:
        """The shortest table of a spec file that gives this spec."""
        return {"op": self.op} | {key: _as_lists(value) for key, value in self._given().items() if key in KEYS[self.op]}

    def _given(self) -> dict[str, Any]:
        """The values that differ from their defaults, each in its shortest form."""
        given = {}
        for key in fields(self):
            value = getattr(self, key.name)
            if key.name == "padding":
                value = tuple(pad[0] if isinstance(pad, tuple) and pad[0] == pad[1] else pad for pad in value)
            if key.name == "stride" and value == self._default_stride():
                value = None
            if isinstance(value, Activation):
                value = value.plain
            elif isinstance(value, tuple) and key.name != "shapes" and len(set(value)) == 1:
                value = value if isinstance(value[0], tuple) else value[0]
            if value != key.default and key.name in ALL_KEYS:
                given[key.name] = value
        return given

    def _default_stride(self) -> tuple[int, ...]:
        stride: tuple[int, ...] = self.kernel_size if "ceil_mode" in KEYS[self.op] else (1,) * self.dims
        return stride

    def _convert(self, key: str, read: Callable[[str, Any], Any], optional: bool = False) -> None:
        value = getattr(self, key)
        if value is not None or not optional:
            object.__setattr__(self, key, read(key, value))

    def _read_window(self, channel_axis: int) -> None:
        self._convert("op", partial(values.word, known=OPS))
        needed = "kernel_size" if "kernel_size" in KEYS[self.op] else "output_size"
        if getattr(self, needed) is None:
            raise SpecError(f"{needed} is missing. Add it, as in {needed} = 3.")
        if self.dims is None:
            raise SpecError("dims is missing. Add the number of spatial axes, as in dims = 2.")
        self._convert("dims", partial(values.integer, most=values.MAX_DIMS))

        def each(read: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
            return partial(values.per_axis, dims=self.dims, read=read, channel_axis=channel_axis)

        self._convert("kernel_size", each(values.integer), optional=True)
        self._convert(
            "stride", lambda key, value: self._default_stride() if value is None else each(values.integer)(key, value)
        )
        self._convert("dilation", each(values.integer))
        self._convert("padding", lambda _, value: padding.read(value, self.dims, channel_axis))
        self._convert("padding_mode", each(partial(values.word, known=padding.MODES)))
        self._convert("output_padding", each(partial(values.integer, least=0)))
        self._convert("output_size", each(values.integer), optional=True)
        if math.prod(self.kernel_size or ()) > (most := sparse.MAX_TAPS if self.sparse else values.MAX_TAPS):
            raise SpecError(f"kernel_size = {self.kernel_size} has too many taps. Use at most {most}.")

    def _read_options(self) -> None:
        for key in ("flip", "bias", "residual", "ceil_mode", "return_indices", "count_include_pad"):
            self._convert(key, values.flag)
        self._convert("prefix", self._read_prefix)
        self._convert("activation", lambda _, value: read_activation(value))
        self._convert("divisor_override", values.divisor, optional=True)
        self._convert("p", values.power)
        self._convert("dtype", values.dtype, optional=True)
        self._convert("layout", partial(values.word, known=LAYOUTS), optional=True)
        weight_layouts = (*LAYOUTS, "taps_first") if self.sparse else LAYOUTS
        self._convert("weight_layout", partial(values.word, known=weight_layouts), optional=True)
        self._convert("sites", partial(values.word, known=SITES))
        self._convert("rows", partial(values.integer, most=sparse.MAX_ROWS), optional=True)
        self._convert("name", values.identifier, optional=True)

    def _read_prefix(self, key: str, value: Any) -> int:
        if self.op != "conv" or value is False:
            return int(value) if isinstance(value, bool) else values.integer(key, value, least=0)
        fixed = padding.fixed(self.padding[0], extent(self.kernel_size[0], self.dilation[0]), self.stride[0])
        if value is True and (fixed is None or fixed[0] < 1):
            raise SpecError(
                "prefix = true needs a fixed amount of padding before the first spatial axis, which "
                f'{self.padding[0]!r} does not give. Use a padding such as "causal", or give a number of cells.'
            )
        cells = fixed[0] if fixed and value is True else values.integer(key, value, least=0)
        return cells if fixed is None else geometry.check_prefix(cells, fixed[0])

    def _check_keys(self) -> None:
        for key, value in self._given().items():
            if key not in KEYS[self.op]:
                homes = values.either(f'"{op}"' for op, keys in KEYS.items() if key in keys)
                raise SpecError(
                    f"{key} = {values.show(value)} does not apply to {self.op}. Remove it, or use op = {homes}."
                )

    def _check_padding(self) -> None:
        for index, (pad, mode) in enumerate(zip(self.padding, self.padding_mode, strict=True)):
            if mode != "zeros" and isinstance(pad, tuple) and min(pad) < 0:
                raise SpecError(f'padding {pad} crops, which padding_mode = "{mode}" cannot. Use "zeros" on that axis.')
            extra = 0 if self.output_size else self.output_padding[index]
            limit = max(self.stride[index], self.dilation[index])
            if extra and pad in padding.SIZE_FIXING:
                raise SpecError(f'output_padding = {extra} conflicts with "{pad}", which fixes the size. Remove one.')
            if extra >= limit:
                raise SpecError(
                    f"output_padding = {extra} must be below max(stride, dilation). Use at most {limit - 1}."
                )
        for axis in self.window.axes:
            if max(axis.before or 0, axis.after or 0) > values.MAX_EXTENT:
                raise SpecError(
                    f"padding = {self.padding} comes to {(axis.before, axis.after)}, past {values.MAX_EXTENT} cells. "
                    "Use a smaller dilation."
                )

    def _read_channels(self) -> None:
        for key in ("in_channels", "out_channels"):
            self._convert(key, partial(values.integer, most=values.MAX_CHANNELS), optional=True)
        if isinstance(self.groups, str):
            self._convert("groups", partial(values.word, known=("depthwise",)))
        else:
            self._convert("groups", partial(values.integer, most=values.MAX_CHANNELS))

    def _read_shapes(self) -> None:
        example = f"[[{', '.join(['8', str(self.in_channels or 16), *['32'] * self.dims])}]]"
        if not values.is_sequence(self.shapes) or not all(map(values.is_sequence, self.shapes)):
            raise SpecError(f"shapes = {values.show(self.shapes)} is not a list of shapes. Write it as in {example}.")
        if len(self.shapes) > MAX_SHAPES:
            raise SpecError(f"shapes has {len(self.shapes)} entries. Use at most {MAX_SHAPES}.")
        shapes = tuple(
            tuple(values.integer(f"shapes[{index}][{axis}]", size, least=0) for axis, size in enumerate(shape))
            for index, shape in enumerate(self.shapes)
        )
        object.__setattr__(self, "shapes", shapes)

    def _check_sizes(self) -> None:
        if self.groups == "depthwise" and self.out_channels is None:
            object.__setattr__(self, "out_channels", self.in_channels)
        geometry.check_groups(self, self.in_channels, self.out_channels)
        if self.rows and not self.shapes and self.in_channels:
            object.__setattr__(self, "shapes", (self._room_for(self.rows, self.in_channels),))
        for shape in self.shapes:
            sizes = geometry.resolve(self, shape)
            if self.sites == "input":
                geometry.check_same_shape(sizes)
            if self.rows and self.rows > (cells := shape[0] * math.prod(shape[2:])):
                raise SpecError(f"rows = {self.rows} do not fit {shape}, which has {cells} sites. Use at most that.")

    def _room_for(self, rows: int, channels: int) -> tuple[int, ...]:
        side = math.ceil((8 * rows) ** (1 / self.dims))
        return (1, channels, *(min(side + axis.extent, values.MAX_EXTENT) for axis in self.window.axes))

    def _axis(self, index: int) -> Axis:
        if self.kernel_size is None:
            return Axis()  # such an op's windows follow from its sizes
        size, stride, pad = self.kernel_size[index], self.stride[index], self.padding[index]
        dilation = self.dilation[index] if size > 1 else 1
        before: int | None
        after: int | None
        if not self.transposed:
            before, after = padding.fixed(pad, extent(size, dilation), stride) or (None, None)
            before = before and before - (0 if index else self.prefix)
        elif self.output_size and pad in padding.SAME:
            before, after = None, None
        else:
            before, after = padding.crop(pad, extent(size, dilation), stride)
            after = None if self.output_size else after - self.output_padding[index]
        if self.ceil_mode and stride > 1:
            after = None  # the last window may hang over by more
        mode = "zeros" if (before, after) == (0, 0) else self.padding_mode[index]
        return Axis(size, stride, dilation, before, after, mode)


ALL_KEYS = tuple(key.name for key in fields(Spec) if key.name not in ("name", "source"))


def _as_lists(value: Any) -> Any:
    return [_as_lists(entry) for entry in value] if isinstance(value, tuple) else value
