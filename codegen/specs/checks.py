"""Checks a new spec's values, and brings each into the one form in which a spec stores it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import geometry, padding, sequences, slips, tensor_types, values
from convgen.codegen.specs.description import Description
from convgen.codegen.specs.epilogue import MOMENTS, Epilogue
from convgen.codegen.specs.epilogue_keys import read_activation, read_formulas, read_operands
from convgen.codegen.specs.functions import NARROW
from convgen.codegen.specs.ops import KEYS, LAYOUTS, MAX_SHAPES, OPS, SITES
from convgen.codegen.specs.prologue import Prologue
from convgen.codegen.specs.window import extent


def settle(spec: Description, channel_axis: int) -> None:
    """In place, as the last step of making it."""
    _read_window(spec, channel_axis)
    _read_options(spec)
    _read_channels(spec)
    _convert(spec, "shapes", partial(_read_shapes, spec))
    _convert(spec, "dtypes", partial(tensor_types.read, spec))
    # Only now is every value of a type that can be compared and shown.
    _check_keys(spec)
    check_quantised(spec, spec.dtype)
    _check_padding(spec)
    sequences.check(spec)
    _check_sizes(spec)


def _convert(spec: Description, key: str, read: Callable[[str, Any], Any], optional: bool = False) -> None:
    value = getattr(spec, key)
    if value is not None or not optional:
        object.__setattr__(spec, key, slips.explained(read, key, value))


def _read_window(spec: Description, channel_axis: int) -> None:
    _convert(spec, "op", partial(values.word, known=OPS))
    needed = "kernel_size" if "kernel_size" in KEYS[spec.op] else "output_size"
    if getattr(spec, needed) is None:
        raise SpecError(f"{needed} is missing. Add it, as in {needed} = 3.")
    if spec.dims is None:
        raise SpecError("dims is missing. Add the number of spatial axes, as in dims = 2.")
    _convert(spec, "dims", partial(values.integer, most=values.MAX_DIMS))

    def each(read: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
        return partial(values.per_axis, dims=spec.dims, read=read, channel_axis=channel_axis)

    _convert(spec, "kernel_size", each(values.integer), optional=True)
    _convert(
        spec, "stride", lambda key, value: spec.default_stride if value is None else each(values.integer)(key, value)
    )
    _convert(spec, "dilation", each(values.integer))
    _convert(spec, "upsample", each(partial(values.integer, most=values.MAX_UPSAMPLE)))
    _convert(spec, "padding", lambda _, value: padding.read(value, spec.dims, channel_axis))
    _convert(spec, "padding_mode", each(partial(values.word, known=padding.MODES)))
    _convert(spec, "output_padding", each(partial(values.integer, least=0)))
    _convert(spec, "output_size", each(values.integer), optional=True)
    if math.prod(spec.kernel_size or ()) > (most := values.MAX_SPARSE_TAPS if spec.sparse else values.MAX_TAPS):
        raise SpecError(f"kernel_size = {spec.kernel_size} has too many taps. Use at most {most}.")


def _read_options(spec: Description) -> None:
    for key in ("flip", "bias", "residual", "ceil_mode", "return_indices", "count_include_pad"):
        _convert(spec, key, values.flag)
    for key in (*sequences.INDICES, "return_prefix", "recompute"):
        _convert(spec, key, values.flag)
    _convert(spec, "state", partial(_read_state, spec), optional=True)
    _convert(spec, "prefix", partial(_read_prefix, spec))
    _read_pointwise(spec)
    _convert(spec, "divisor_override", values.divisor, optional=True)
    _convert(spec, "p", values.power)
    _convert(spec, "dtype", partial(values.dtype, known=(*values.DTYPES, *values.QUANTISED)), optional=True)
    _convert(spec, "layout", partial(values.word, known=LAYOUTS), optional=True)
    weight_layouts = (*LAYOUTS, "taps_first") if spec.sparse else LAYOUTS
    _convert(spec, "weight_layout", partial(values.word, known=weight_layouts), optional=True)
    _convert(spec, "sites", partial(values.word, known=SITES))
    _convert(spec, "rows", partial(values.integer, most=values.MAX_ROWS), optional=True)
    _convert(spec, "name", values.identifier, optional=True)


def _read_pointwise(spec: Description) -> None:
    _convert(spec, "activation", lambda _, value: read_activation(value))
    _convert(spec, "operands", read_operands)
    _convert(spec, "moments", partial(values.word, known=MOMENTS), optional=True)
    _convert(spec, "out_dtype", partial(values.dtype, known=(*values.DTYPES, *NARROW, "int32")), optional=True)
    first, second = read_formulas(spec.prologue, spec.epilogue, spec.operands, spec.sparse)
    epilogue = Epilogue(spec.bias, spec.residual, spec.activation, second, spec.moments, spec.out_dtype)
    if epilogue.narrows and spec.moments:
        raise SpecError(f'moments needs a result of 16 bits or more, but out_dtype = "{spec.out_dtype}". Remove one.')
    object.__setattr__(spec, "prologue", first and Prologue(formula=first))
    object.__setattr__(spec, "epilogue", epilogue)


def _read_prefix(spec: Description, key: str, value: Any) -> int:
    if spec.op != "conv" or value is False:
        return int(value) if isinstance(value, bool) else values.integer(key, value, least=0)
    fixed = padding.fixed(spec.padding[0], extent(spec.kernel_size[0], spec.dilation[0]), spec.stride[0])
    if value is True and (fixed is None or fixed[0] < 1):
        raise SpecError(
            "prefix = true needs a fixed amount of padding before the first spatial axis, which "
            f'{spec.padding[0]!r} does not give. Use a padding such as "causal", or give a number of cells.'
        )
    cells = fixed[0] if fixed and value is True else values.integer(key, value, least=0)
    return cells if fixed is None else geometry.check_prefix(cells, fixed[0])


def _read_state(spec: Description, key: str, value: Any) -> int | None:
    if isinstance(value, bool):
        return (extent(spec.kernel_size[0], spec.dilation[0]) - 1 if spec.kernel_size else 0) if value else None
    return values.integer(key, value, least=0)


def _check_keys(spec: Description) -> None:
    for key, value in spec.given().items():
        if key not in KEYS[spec.op]:
            homes = values.either(f'"{op}"' for op, keys in KEYS.items() if key in keys)
            raise SpecError(
                f"{key} = {values.show(value)} does not apply to {spec.op}. Remove it, or use op = {homes}."
            )


def check_quantised(spec: Description, dtype: str | None) -> None:
    """`dtype` is that of x, if it is known."""
    if spec.out_dtype == "int32" and (dtype not in (None, "int8") or spec.prologue):
        raise SpecError('out_dtype = "int32" holds the exact sums of an int8 x and weight. Use those, or "float32".')
    if spec.out_dtype == "int32" and (spec.epilogue.formula or spec.activation or spec.moments):
        raise SpecError(
            'out_dtype = "int32" is exact, but an epilogue, an activation and moments are computed in float32. '
            'Remove them, or use out_dtype = "float32".'
        )
    if dtype not in values.QUANTISED:
        return
    if "out_dtype" not in KEYS[spec.op]:
        raise SpecError(f"{dtype} suits only conv and conv_transpose. Use {values.either(values.DTYPES)}.")
    if spec.out_dtype is None:
        raise SpecError(
            f'{dtype} needs an out_dtype, since its sums do not fit in 8 bits. Give one, such as "bfloat16".'
        )
    if spec.prologue:
        raise SpecError(f"a prologue's value would be rounded to {dtype} again. Make it the previous layer's epilogue.")


def _check_padding(spec: Description) -> None:
    if spec.prefix and spec.window.upsamples:
        raise SpecError("a prefix cannot be combined with upsample. Upsample x first, or join the prefix to it.")
    for index, (pad, mode) in enumerate(zip(spec.padding, spec.padding_mode, strict=True)):
        if mode != "zeros" and isinstance(pad, tuple) and min(pad) < 0:
            raise SpecError(f'padding {pad} crops, which padding_mode = "{mode}" cannot. Use "zeros" on that axis.')
        extra = 0 if spec.output_size else spec.output_padding[index]
        limit = max(spec.stride[index], spec.dilation[index])
        if extra and pad in padding.SIZE_FIXING:
            raise SpecError(f'output_padding = {extra} conflicts with "{pad}", which fixes the size. Remove one.')
        if extra >= limit:
            raise SpecError(f"output_padding = {extra} must be below max(stride, dilation). Use at most {limit - 1}.")
    for axis in spec.window.axes:
        if max(axis.before or 0, axis.after or 0) > values.MAX_EXTENT:
            raise SpecError(
                f"padding = {spec.padding} comes to {(axis.before, axis.after)}, past {values.MAX_EXTENT} cells. "
                "Use a smaller dilation."
            )


def _read_channels(spec: Description) -> None:
    for key in ("in_channels", "out_channels"):
        _convert(spec, key, partial(values.integer, most=values.MAX_CHANNELS), optional=True)
    _convert(spec, "groups", _read_groups)


def _read_groups(key: str, value: Any) -> int | str:
    if isinstance(value, str):
        return values.word(key, value, known=("depthwise",))
    return values.integer(key, value, most=values.MAX_CHANNELS)


def _read_shapes(spec: Description, key: str, shapes: Any) -> tuple[tuple[int, ...], ...]:
    example = f"[[{', '.join(['8', str(spec.in_channels or 16), *['32'] * spec.dims])}]]"
    if not values.is_sequence(shapes) or not all(map(values.is_sequence, shapes)):
        raise SpecError(f"{key} = {values.show(shapes)} is not a list of shapes. Write it as in {example}.")
    if len(shapes) > MAX_SHAPES:
        raise SpecError(f"{key} has {len(shapes)} entries. Use at most {MAX_SHAPES}.")
    return tuple(
        tuple(values.integer(f"{key}[{index}][{axis}]", size, least=0) for axis, size in enumerate(shape))
        for index, shape in enumerate(shapes)
    )


def _check_sizes(spec: Description) -> None:
    if spec.groups == "depthwise" and spec.out_channels is None:
        object.__setattr__(spec, "out_channels", spec.in_channels)
    geometry.check_groups(spec, spec.in_channels, spec.out_channels)
    if spec.rows and not spec.shapes and spec.in_channels:
        object.__setattr__(spec, "shapes", (_room_for(spec, spec.rows, spec.in_channels),))
    for shape in spec.shapes:
        sizes = geometry.resolve(spec, shape)
        if spec.sites == "input":
            geometry.check_same_shape(sizes)
        if spec.rows and spec.rows > (cells := shape[0] * math.prod(shape[2:])):
            raise SpecError(f"rows = {spec.rows} do not fit {shape}, which has {cells} sites. Use at most that.")


def _room_for(spec: Description, rows: int, channels: int) -> tuple[int, ...]:
    side = math.ceil((8 * rows) ** (1 / spec.dims))
    return (1, channels, *(min(side + axis.extent, values.MAX_EXTENT) for axis in spec.window.axes))
