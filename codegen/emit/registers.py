"""Tuples of values that a thread keeps in its registers."""

from convgen.codegen.emit.text import lines


def halve(tile: str, rows: str, columns: str, times: str) -> str:
    """Sets the tuple `parts` to the pieces of `tile`, whose columns are halved so many `times`."""
    return lines(
        f"parts = ({tile},)",
        f"for level in tl.static_range({times}):",
        "    halves = ()",
        "    for part in tl.static_range(1 << level):",
        f"        left, right = parts[part].reshape({rows}, 2, {columns} >> (level + 1)).permute(0, 2, 1).split()",
        "        halves += (left, right)",
        "    parts = halves",
    )


def join(values: str, count: str = "RUN", bits: str = "RUN_BITS", index: str = "r") -> str:
    """Sets `parts[0]` to the (BLOCK, `count`) tile whose column `r` is that `index` of the tuple `values`."""
    return lines(
        "parts = ()",
        f"for r in tl.static_range({count}):",
        f"    parts += ({values}[{index}][:, None],)",
        f"for level in tl.static_range({bits}):",
        "    pairs = ()",
        f"    for part in tl.static_range(0, {count} >> level, 2):",
        "        pairs += (tl.join(parts[part], parts[part + 1]).permute(0, 2, 1).reshape(BLOCK, 2 << level),)",
        "    parts = pairs",
    )


def stack(tiles: str, first: str, count: int, bits: str) -> str:
    """Stacks `1 << bits` of the `count` tiles, from `first` on, along a third axis of `stacked`. The last repeats.

    A tile that first got that axis by indexing would pass through shared memory on its own, between two barriers.
    """
    return lines(
        "parts = ()",
        f"for j in tl.static_range({first}, {first} + (1 << {bits})):",
        f"    parts += ({tiles}[j if j < {count} else {count - 1}],)",
        f"for level in tl.static_range({bits}):",
        "    joined = ()",
        f"    for j in tl.static_range(1 << ({bits} - 1 - level)):",
        f"        joined += (tl.join(parts[j], parts[j + (1 << ({bits} - 1 - level))]),)",
        "    parts = joined",
        f"stacked = parts[0].reshape(parts[0].shape[0], parts[0].shape[1], 1 << {bits})",
    )


def sum_rows(rows: str, columns: str, bits: str) -> str:
    """Sets `totals` to `stacked` summed over its first axis, which lies across the warps."""
    return lines(
        "# A gather passes through shared memory once, and leaves all that it must add up with one thread.",
        f"at, apart = tl.arange(0, {rows} * {columns} << {bits}), {columns} << {bits}",
        f"at = (at % apart // {columns} * {rows} + at // apart) * {columns} + at % {columns}",
        f"totals = tl.gather(stacked.permute(2, 0, 1).reshape(at.shape), at, 0).reshape({rows}, {columns} << {bits})",
        f"totals = tl.sum(totals, 0).reshape(1 << {bits}, {columns}).trans()",
    )


def append_widened(values: str) -> str:
    """Appends `value` to a tuple, in the type of the sums."""
    return lines(widen("value"), f"{values} += (value.to(SUM),)")


def widen(name: str) -> str:
    """From bfloat16 alone."""
    return lines(
        f"if {name}.dtype == tl.bfloat16:  # a shift takes fewer instructions than the compiler's own conversion",
        f"    {name} = ({name}.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)",
    )
