"""The keys of a spec, and what follows from them before any size is known."""

import math
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property
from typing import Any

from convgen.codegen.specs import padding, values
from convgen.codegen.specs.epilogue import OPERANDS, Activation, Epilogue, Operand, argument
from convgen.codegen.specs.epilogue_keys import given_names
from convgen.codegen.specs.ops import ALL_KEYS, KEYS, OPS, PASSES
from convgen.codegen.specs.pooling import Pool
from convgen.codegen.specs.use import Use
from convgen.codegen.specs.window import Axis, Window, extent

# The sequence kernels hold a window's tokens in registers, and all of a state that is not a ring. Their code grows
# with the square of the window: at 16 taps, one takes over a minute to compile.
_MOST_KEPT, _MOST_COLUMNS = 8, 32


@dataclass(frozen=True)
class Description:
    """Not yet checked. `Spec` is the one to make."""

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
    sequence_ids: bool = False
    return_prefix: bool = False
    recompute: bool = False
    state: int | None = None  # its columns; true is the fewest that the window needs
    state_slots: bool = False
    state_positions: bool = False
    activation: Any = None
    epilogue: Any = None  # given as text, and stored as the `Epilogue` with all else that follows the sum
    prologue: Any = None  # given as text, and stored as a `Prologue`
    operands: Any = ()
    upsample: Any = 1
    moments: str | None = None
    out_dtype: Any = None
    ceil_mode: bool = False
    return_indices: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None
    p: float = 2.0
    in_channels: int | None = None
    out_channels: int | None = None
    dtype: Any = None
    dtypes: Any = ()  # of the tensors whose type is not the usual one beside `dtype`
    layout: str | None = None
    weight_layout: str | None = None  # where it differs from the input's
    sites: str = "window"
    shapes: Any = ()
    rows: int | None = None  # the sites of each shape
    name: str | None = None
    source: str | None = field(default=None, compare=False, repr=False)  # the file that it came from
    use: Use | None = field(default=None, repr=False)  # by a model; else each pass runs once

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
    def sums_bias_with_weight(self) -> bool:
        """Whether the weight-gradient pass has the bias's gradient as the sum of its own y."""
        return self.bias and self.epilogue.only_adds and self.op == "conv" and not self.window.upsamples

    @property
    def sequential(self) -> bool:
        """Whether it has any of the keys of `sequences.py`."""
        return self.sequence_ids or self.return_prefix or self.recompute or self.state is not None

    @property
    def margins(self) -> tuple[int, int] | None:
        """The zeros around the first axis, a prefix's cells included, if that axis has one result for each cell."""
        axis = self.window.axes[0]
        if axis.before is None or axis.after is None or axis.stride > 1 or axis.mode != "zeros":
            return None
        pair = (axis.before + self.prefix, axis.after)
        return pair if min(pair) >= 0 and sum(pair) == axis.extent - 1 else None

    @property
    def is_causal(self) -> bool:
        return self.margins == (self.window.axes[0].extent - 1, 0)

    @property
    def suits_sequence_kernels(self) -> bool:
        """Whether they take it, if it has one channel to a group."""
        if not (self.sequential and self.dims == 1 and self.is_causal) or self.residual or self.epilogue.formula:
            return False
        is_held = self.state is None or 0 < self.state <= (values.MAX_EXTENT if self.state_positions else _MOST_COLUMNS)
        return is_held and self.window.axes[0].extent - 1 <= _MOST_KEPT

    @property
    def has_sequence_kernels(self) -> bool:
        """As far as its own channels tell."""
        counts = {self.in_channels, self.out_channels, *(shape[1] for shape in self.shapes)} - {None}
        return self.suits_sequence_kernels and len(counts) <= 1 and self.groups in ("depthwise", *counts)

    @property
    def input_name(self) -> str:
        """What passes call the op's input."""
        return "y" if self.transposed else "x"

    @cached_property
    def arguments(self) -> dict[str, Operand]:
        """The epilogue's operands, by the names that a call gives them."""
        own = given_names(self.epilogue.formula, self.operands)
        return {one.name: one for one in self.epilogue.addends} | {argument(name): one for name, one in own.items()}

    @cached_property
    def prologue_arguments(self) -> dict[str, Operand]:
        own = given_names(self.prologue and self.prologue.formula, self.operands)
        return {argument(name): one for name, one in own.items()}

    def operand_shapes(self, source: tuple[int, ...], result: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """Of all those arguments, for an input and a result of these shapes.

        A user's own have one cell on each axis that they do not list. So has one of both expressions, wherever the
        two shapes differ.
        """
        # A sparse result is (rows, channels), and its rows go through the samples and the space.
        axes = [{"batch", "spatial"} if self.sparse else {"batch"}, {"channel"}, *[{"spatial"}] * (len(result) - 2)]
        shapes = {one.name: one.shape(result) for one in self.epilogue.addends}
        for name, varies in ((argument(name), set(varies)) for name, varies in self.operands):
            whole = result if name in self.arguments else source
            if name in self.arguments and name in self.prologue_arguments:
                listed = zip(axes, source, result, strict=True)
                whole = tuple(size if own & varies and size == other else 1 for own, size, other in listed)
            shapes[name] = tuple(size if own & varies else 1 for own, size in zip(axes, whole, strict=True))
        return shapes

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
        if self.quantised or self.state is not None:
            return PASSES[:1]
        return PASSES[:2] if self.pool or self.has_sequence_kernels else PASSES

    @property
    def quantised(self) -> bool:
        """Whether x and the weight have 8 bits. It then has no gradient."""
        return self.dtype in values.QUANTISED or self.out_dtype == "int32"

    @property
    def assumed_dtype(self) -> str:
        """Of x, for the tools that work without a call."""
        return str(self.dtype or ("int8" if self.quantised else "float32"))

    @property
    def runs(self) -> dict[str, int]:
        """The passes that are needed, each with how often it runs in a step."""
        if self.epilogue.narrows:
            return {"forward": dict(self.use.runs).get("forward", 1) if self.use else 1}
        return dict(self.use.runs) if self.use else dict.fromkeys(self.passes, 1)

    @cached_property
    def window(self) -> Window:
        """The window of the convolution that this op is, or is the transpose of."""
        return Window(tuple(map(self._axis, range(self.dims))), self.flip and math.prod(self.kernel_size or ()) > 1)

    def table(self) -> dict[str, Any]:
        """The shortest table of a spec file that gives this spec."""
        return {"op": self.op} | {key: _as_lists(value) for key, value in self.given().items() if key in KEYS[self.op]}

    def given(self) -> dict[str, Any]:
        """The values that differ from their defaults, each in its shortest form."""
        given = {}
        for key in fields(self):
            value = getattr(self, key.name)
            if key.name == "padding":
                value = tuple(pad[0] if isinstance(pad, tuple) and pad[0] == pad[1] else pad for pad in value)
            if key.name == "stride" and value == self.default_stride:
                value = None
            if isinstance(value, Activation):
                value = value.plain
            elif isinstance(value, Epilogue):
                value = value.formula and value.formula.text
            elif key.name == "operands":
                value = {name: list(axes) for name, axes in value} or ()
            elif key.name == "dtypes":
                value = types_as_table(value) or ()
            elif isinstance(value, tuple) and key.name != "shapes" and len(set(value)) == 1:
                value = value if isinstance(value[0], tuple) else value[0]
            if value != key.default and key.name in ALL_KEYS:
                given[key.name] = value
        return given

    @property
    def default_stride(self) -> tuple[int, ...]:
        stride: tuple[int, ...] = self.kernel_size if "ceil_mode" in KEYS[self.op] else (1,) * self.dims
        return stride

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
        return Axis(size, stride, dilation, before, after, mode, self.upsample[index])


def types_as_table(dtypes: tuple[tuple[str, str], ...]) -> dict[str, Any]:
    """With the operands in a table of their own, which is what TOML makes of `operands.gain`."""
    own = {name.removeprefix(OPERANDS): dtype for name, dtype in dtypes if name.startswith(OPERANDS)}
    others = {name: dtype for name, dtype in dtypes if not name.startswith(OPERANDS)}
    return {**others, "operands": own} if own else others


def _as_lists(value: Any) -> Any:
    return [_as_lists(entry) for entry in value] if isinstance(value, tuple) else value
