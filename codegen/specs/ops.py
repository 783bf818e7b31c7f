"""The ops, with the keys that a spec of each takes."""

_COMMON = ("op", "dims", "in_channels", "dtype", "layout", "shapes")
_WINDOW = ("kernel_size", "stride", "padding", "dilation")
_EPILOGUE = ("bias", "residual", "activation", "epilogue", "operands", "moments")
_CONV = (*_WINDOW, "groups", "flip", *_EPILOGUE, "out_channels", "weight_layout", "dtypes")
_POOL = (*_WINDOW, "ceil_mode")
SEQUENCE_KEYS = ("sequence_ids", "return_prefix", "recompute", "state", "state_slots", "state_positions")
_DENSE_ONLY = ("layout", "padding_mode", "prefix", "prologue", "upsample", "out_dtype", *SEQUENCE_KEYS)
KEYS = {
    op: (*_COMMON, *keys)
    for op, keys in {
        "conv": (*_CONV, "padding_mode", "prefix", "prologue", "upsample", "out_dtype", *SEQUENCE_KEYS),
        "conv_transpose": (*_CONV, "output_padding", "output_size", "prologue", "out_dtype"),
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
    f"sparse_{op}": (*(key for key in KEYS[op] if key not in _DENSE_ONLY), "sites", "rows")
    for op in DENSE_OPS
    if "kernel_size" in KEYS[op]
}
OPS = tuple(KEYS)
PASSES = ("forward", "grad_input", "grad_weight")
SITES = ("window", "input", "given")
LAYOUTS = ("channels_first", "channels_last")
MAX_SHAPES = 256

ALL_KEYS = tuple(dict.fromkeys(key for keys in KEYS.values() for key in keys))
