"""What people read. Messages go to stderr, so that stdout holds results alone."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

__all__ = ["print_table", "printable", "say"]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """With control characters spelled out, so that a name from a file cannot command the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def say(message: str) -> None:
    # One write, so that ranks do not interleave.
    print(f"mtrobust: {printable(message)}\n", end="", file=sys.stderr, flush=True)


def print_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[object]], file: TextIO | None = None
) -> None:
    """Cells are `Text`, so that a task called "[bold]" is not read as markup."""
    table = Table(title=_as_text(title), title_justify="left")
    for index, name in enumerate(header):
        table.add_column(_as_text(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_as_text, row))
    console = Console(file=file)
    console.print(table) if console.is_terminal else Console(file=file, width=200).print(table)


def _as_text(cell: object) -> Text:
    return Text("" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else printable(str(cell)))
