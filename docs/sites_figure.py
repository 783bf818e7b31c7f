"""Draws sites.svg from convgen's own sparse ops: python docs/sites_figure.py"""

from pathlib import Path

import torch

import convgen
import convgen.compat.minkowski as ME
from convgen import sparse

PRESENT = (0, 1, 2, 3, 10, 11, 16, 17, 18, 19)
LENGTH, CELL, LEFT, ROW = 20, 24, 330, 38


def rows() -> list[tuple[str, int, list[int]]]:
    """Each with its label, its size and its sites."""
    dense = torch.zeros(1, 1, LENGTH).index_fill(2, torch.tensor(PRESENT), 1)
    x, weight = sparse.from_dense(dense), torch.ones(1, 1, 3)
    with convgen.backend("torch"):
        results = {
            "input": x,
            'sites="window", padding="valid"': sparse.conv(x, weight),
            'sites="window", padding="same"': sparse.conv(x, weight, padding="same"),
            'sites="input", padding="same"': sparse.conv(x, weight, padding="same", sites="input"),
        }
        minkowski = ME.MinkowskiConvolution(1, 1, 3, dimension=1)(ME.to_sparse(dense))
    found = [(label, y.spatial_shape[0], y.coords[:, 1].tolist()) for label, y in results.items()]
    return [*found, ("MinkowskiConvolution", LENGTH, minkowski.C[:, 1].tolist())]


def draw() -> str:
    listed = rows()
    width, height = LEFT + LENGTH * CELL + 10, len(listed) * ROW + 10
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="monospace">']
    lines.append(f'<rect width="{width}" height="{height}" fill="white"/>')
    for index, (label, size, sites) in enumerate(listed):
        top = 12 + index * ROW
        lines.append(f'<text x="10" y="{top + 17}" font-size="15">{label}</text>')
        for cell in range(size):
            fill = ("#2b6cb0" if index else "#444") if cell in sites else "white"
            place = f'x="{LEFT + cell * CELL}" y="{top}" width="{CELL}" height="{CELL}"'
            lines.append(f'<rect {place} fill="{fill}" stroke="#999"/>')
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    Path(__file__).with_name("sites.svg").write_text(draw())
