"""Text for terminals."""

import sys
from collections.abc import Sequence


def as_text(line: str) -> str:
    """Names come from the model, and must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[as_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def complain(text: str) -> None:
    print(*map(as_text, f"npuasync: {text}".split("\n")), sep="\n", file=sys.stderr)
