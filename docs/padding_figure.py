"""Draws docs/padding.svg from convgen's own rules. A test fails when the picture is out of date."""

from pathlib import Path

from convgen import Spec
from convgen.codegen.specs import geometry

CELLS, KERNEL, STRIDE = 7, 4, 2
FORMS = [1, [(0, 3)], [(-1, 2)], "valid", "same", "same_lower", "half", "full", "causal"]
SIDE, LEFT, ROW = 26, 230, 62


def box(x: int, y: int, width: int, height: int, style: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" rx="2" {style}/>'


def text(x: int, y: int, words: str) -> str:
    return f'<text x="{x}" y="{y}">{words}</text>'


def row(form: object, top: int) -> list[str]:
    spec = Spec(dims=1, kernel_size=KERNEL, stride=STRIDE, padding=form, out_channels=1)
    sizes = geometry.resolve(spec, (1, 1, CELLS))
    (before, after), outputs = sizes.pads[0], sizes.y[2]
    shapes = [text(12, top + 17, f"{form!r}".replace("'", '"'))]
    for cell in range(min(-before, 0), CELLS + max(after, 0)):
        cropped = cell < -before or cell >= CELLS + after
        fill = "#ffffff" if not 0 <= cell < CELLS else "#e3e3e3" if cropped else "#9ecae1"
        shapes.append(box(LEFT + cell * SIDE, top, SIDE - 2, SIDE - 2, f'fill="{fill}" stroke="#555555"'))
    for output in range(outputs):
        start, lane = LEFT + (output * STRIDE - before) * SIDE, top + SIDE + 3 + output % 2 * 8
        shapes.append(box(start, lane, KERNEL * SIDE - 4, 4, 'fill="#d95f02"'))
    shapes.append(text(LEFT + 11 * SIDE, top + 17, f"({before}, {after}) gives {outputs}"))
    return shapes


def draw() -> str:
    width, height = 680, 50 + ROW * len(FORMS)
    shapes = [box(0, 0, width, height, 'fill="#ffffff"')]
    shapes.append(
        text(12, 24, f"{CELLS} cells (blue), kernel {KERNEL}, stride {STRIDE}. White is padding; each bar is a window.")
    )
    shapes += [shape for index, form in enumerate(FORMS) for shape in row(form, 48 + index * ROW)]
    font = 'font-family="monospace" font-size="14"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" {font}>'
    return "\n".join([opening, *shapes, "</svg>", ""])


if __name__ == "__main__":
    Path(__file__).with_name("padding.svg").write_text(draw())
