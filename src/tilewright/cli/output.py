"""Printing tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

_WIDTH_IN_A_FILE = 200


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    Console(
        markup=False, emoji=False, highlight=False, width=None if Console().is_terminal else _WIDTH_IN_A_FILE
    ).print(table)
