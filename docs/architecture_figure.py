"""Draws architecture.svg: python docs/architecture_figure.py"""

from pathlib import Path

# Each stage's name, what it holds, and the folder that makes it.
COMPILER = [
    ("Spec", "the op's keys, checked", "codegen/specs"),
    ("Geometry", "every size and pad, for one input", "codegen/specs"),
    ("Problem", "one pass, with strides and types", "codegen/planning"),
    ("Plans", "grids, tiles and arguments", "codegen/schedules"),
    ("Kernel", "Triton source", "codegen/emit"),
]
RUNTIME = [
    ("convgen.conv(x, w)", "arguments become keys", "convgen"),
    ("Call", "found again by shapes and strides", "runtime/calls"),
    ("Pass", "recorded for autograd", "runtime/passes"),
    ("Choice", "the fastest plan, or PyTorch", "runtime/tuning"),
    ("Launch", "allocates, and starts the binary", "runtime/gpu"),
]
WIDTH, HEIGHT, GAP, LEFT, RIGHT, TOP = 280, 66, 24, 70, 440, 44


def arrow(x: int, y: int, dx: int, dy: int, colour: str = "#444") -> str:
    across, down = (dx > 0) - (dx < 0), (dy > 0) - (dy < 0)
    head = f"l{-8 * across - 5 * down} {-8 * down - 5 * across}l{10 * down} {10 * across}z"
    line = f'<path d="M{x} {y}l{dx} {dy}" stroke="{colour}" stroke-width="2"/>'
    return f'{line}<path d="M{x + dx} {y + dy}{head}" fill="{colour}"/>'


def column(left: int, title: str, stages: list[tuple[str, str, str]], fill: str) -> list[str]:
    lines = [f'<text x="{left}" y="28" font-size="16">{title}</text>']
    for index, (name, holds, folder) in enumerate(stages):
        top = TOP + index * (HEIGHT + GAP)
        lines += [
            f'<rect x="{left}" y="{top}" width="{WIDTH}" height="{HEIGHT}" rx="6" fill="{fill}" stroke="#999"/>',
            f'<text x="{left + 12}" y="{top + 21}" font-size="15" font-weight="bold">{name}</text>',
            f'<text x="{left + 12}" y="{top + 40}" font-size="13">{holds}</text>',
            f'<text x="{left + 12}" y="{top + 57}" font-size="13" fill="#555">{folder}/</text>',
            *([arrow(left + WIDTH // 2, top - GAP, 0, GAP)] if index else []),
        ]
    return lines


def draw() -> str:
    width, height = RIGHT + WIDTH + 20, TOP + len(RUNTIME) * (HEIGHT + GAP)
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif">']
    lines.append(f'<rect width="{width}" height="{height}" fill="white"/>')
    lines += column(LEFT, "The runtime: tensors", RUNTIME, "#eef4fb")
    lines += column(RIGHT, "The compiler: plain data", COMPILER, "#f6f3ea")
    middles = [TOP + index * (HEIGHT + GAP) + HEIGHT // 2 for index in range(len(RUNTIME))]
    gap = RIGHT - LEFT - WIDTH
    lines += [arrow(LEFT + WIDTH, y, gap, 0) if y == middles[0] else arrow(RIGHT, y, -gap, 0) for y in middles]
    lines += [
        f'<path d="M{LEFT} {middles[1]}h-30V{middles[-1]}" fill="none" stroke="#2b6cb0" stroke-width="2"/>',
        arrow(LEFT - 30, middles[-1], 30, 0, "#2b6cb0"),
        f'<text transform="translate({LEFT - 40} {middles[3] + 10}) rotate(-90)" font-size="14" fill="#2b6cb0">'
        "a repeated call</text>",
    ]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    Path(__file__).with_name("architecture.svg").write_text(draw())
