"""Markdown tables of measurements, printed a row at a time."""

OURS = "caffelite"

Figures = dict[str, dict[str, float]]
"""What was measured on one net, by engine."""


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    row("---", *["---:"] * (len(columns) - 1))


def row(*texts: str) -> None:
    print("|", " | ".join(text.replace("|", r"\|") for text in texts), "|", flush=True)


def speedup(figures: Figures) -> float | None:
    """The fastest rival's time over ours."""
    rivals = [figure["ms"] for engine, figure in figures.items() if engine != OURS]
    return min(rivals) / figures[OURS]["ms"] if rivals and OURS in figures else None


def cells(figures: Figures, engines: list[str], key: str) -> list[str]:
    """One figure of each engine, with the lowest in bold."""
    values = {engine: figure[key] for engine, figure in figures.items() if figure[key] is not None}
    texts = dict.fromkeys(figures, "-")
    for engine, value in values.items():
        text = f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
        texts[engine] = f"**{text}**" if value == min(values.values()) else text
    return [texts.get(engine, "failed") for engine in engines]
