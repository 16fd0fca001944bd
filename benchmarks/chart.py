"""Draws the README's chart from the first llama.cpp table in docs/performance.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| (\S+) \| (\w+) \|[^|]*; ([\d.]+)x \|[^|]*; ([\d.]+)x \|", re.MULTILINE)
LEFT, TOP, PITCH, PANEL, UNIT = 130, 56, 19, 330, 72  # in pixels; UNIT is llama.cpp's speed


def _text(x, y, words, anchor="start", weight="normal"):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" font-weight="{weight}">{words}</text>'


def draw(page):
    rows = ROW.findall(page.split("## Beside llama.cpp")[1].split("\n#")[0])
    width, bottom = LEFT + 2 * PANEL, TOP + PITCH * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 26}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(12, 20, "offroad's speed over llama.cpp's", weight="bold"),
    ]
    for i, (shape, weights, *speeds) in enumerate(rows):
        y = TOP + PITCH * i
        parts.append(_text(LEFT - 8, y + 11, f"{shape}, {weights}", "end"))
        for x, speed in zip((LEFT, LEFT + PANEL), speeds, strict=True):
            length, colour = UNIT * float(speed), "#2a7ab0" if float(speed) >= 1 else "#d9822b"
            parts.append(f'<rect x="{x}" y="{y}" width="{length:.0f}" height="14" fill="{colour}"/>')
            parts.append(_text(x + max(length, UNIT) + 5, y + 11, speed))
    for x, step in ((LEFT, "Prefill"), (LEFT + PANEL, "Decode")):
        parts.append(_text(x, TOP - 10, step, weight="bold"))
        parts.append(f'<path d="M{x + UNIT} {TOP - 4}V{bottom}" stroke="black" stroke-dasharray="3"/>')
        parts.append(_text(x + UNIT, bottom + 14, "llama.cpp", "middle"))
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "llama.svg").write_text(draw((DOCS / "performance.md").read_text()))
