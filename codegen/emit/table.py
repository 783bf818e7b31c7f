"""How sparse kernels read the two forms of table that runtime/sparse/table.py makes: tiles of rows, and pairs."""

from convgen.codegen.emit.axes import Axes
from convgen.codegen.emit.text import lines


def cells(axes: Axes, box: str) -> str:
    """Sets `n` and each axis's cell from `key`, which numbers the cells of that box."""
    inwards = (
        f"key, cell_{a} = key // {box}_size_{a}, key % {box}_size_{a} + {box}_low_{a}" for a in axes.each("{a}")[::-1]
    )
    return lines(*inwards, f"n = key + {box}_low_n")


def open_tile() -> str:
    """Finds the BLOCK_M rows of the table from `first` on, and the `count` taps that any row of their tile has."""
    return lines(
        "if first >= rows:  # the grid also serves larger tables",
        "    return",
        "tile, lanes = first // TILE, first % TILE + tl.arange(0, BLOCK_M)",
        "count = tl.load(counts_ptr + tile)",
        "neighbours_ptr += tile.to(tl.int64) * (TAPS * TILE)",
    )


def load_targets() -> str:
    """The rows of the result that this program writes."""
    return "target = tl.load(targets_ptr + (tile * TILE + lanes)).to(INDEX)[:, None]"


def open_pairs(block: str) -> str:
    """Takes `tap` and `split` from `program`, and finds that split's share of the tap's pairs."""
    return lines(
        "split, tap = program // TAPS, program % TAPS",
        f"first = split * steps * {block}",
        f"last = tl.minimum(tl.load(counts_ptr + tap), first + steps * {block})",
        "x_rows_ptr = pairs_ptr + 2 * tap.to(tl.int64) * rows",
        "y_rows_ptr = x_rows_ptr + rows",
    )


def load_pairs(block: str) -> str:
    """Loads `x_row` and `y_row` for the pairs from `start` on."""
    return lines(
        f"pairs = start + tl.arange(0, {block})",
        "x_row = tl.load(x_rows_ptr + pairs, pairs < last, other=0).to(INDEX)[:, None]",
        "y_row = tl.load(y_rows_ptr + pairs, pairs < last, other=0).to(INDEX)[:, None]",
        "pair_ok = (pairs < last)[:, None]",
    )
