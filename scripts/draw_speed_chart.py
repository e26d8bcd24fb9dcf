"""Draw docs/speed.svg from the first table of docs/performance.md."""

from html import escape
from itertools import dropwhile, takewhile
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LEFT, TOP, PITCH, PIXELS_PER_UNIT, WIDTH = 110, 34, 24, 230, 720


def speedups() -> dict[str, tuple[float, str]]:
    """For each net, the fastest rival's time over ours, and both times in words."""
    lines = dropwhile(lambda line: not line.startswith("|"), (DOCS / "performance.md").read_text("utf-8").splitlines())
    table = [[cell.strip(" *") for cell in line.strip("|").split("|")] for line in takewhile(bool, lines)]
    (_, _, *rivals, _), _, *rows, _ = table
    results = {}
    for net, ours, *times, _ in rows:
        time, rival = min(zip(times, rivals, strict=True), key=lambda pair: float(pair[0]))
        results[net] = float(time) / float(ours), f"{ours} ms, {rival} {time}"
    return results


def chart(bars: dict[str, tuple[float, str]]) -> str:
    bottom, level = TOP + PITCH * len(bars), LEFT + PIXELS_PER_UNIT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 22}" font-family="sans-serif" '
        'font-size="13"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="20" font-weight="bold">Speed over the fastest rival on each net (f32, batch 1)</text>',
    ]
    for number, (net, (ratio, times)) in enumerate(bars.items()):
        y, length = TOP + PITCH * number, round(ratio * PIXELS_PER_UNIT)
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(net)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length}" height="19" fill="#2b6cb0"/>',
            f'<text x="{LEFT + 8}" y="{y + 14}" fill="white">{escape(times)}</text>',
            f'<text x="{LEFT + length + 6}" y="{y + 14}">{ratio:.2f}x</text>',
        ]
    parts += [
        f'<path d="M{level} {TOP - 4}V{bottom}" stroke="#111" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{bottom + 14}" text-anchor="middle">as fast</text></svg>',
    ]
    return "\n".join(parts) + "\n"


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart(speedups()), "utf-8")
