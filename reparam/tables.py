"""Reports that print in a terminal and in a notebook."""

import html
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_WIDTH = 100


class Table(NamedTuple):
    """A verdict, a grid of cells, notes and some closing code. Everything in it is plain text."""

    verdict: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    notes: Sequence[str] = ()
    code: str = ""


def _cell(value: object) -> str:
    return f"{value + 0.0:.4g}" if isinstance(value, float) else str(value)


class Report(ABC):
    """Gives `print`, the prompt and notebooks the same table."""

    @abstractmethod
    def table(self) -> Table:
        """The report's content."""

    def __repr__(self) -> str:
        table = self.table()
        blocks = [textwrap.fill(table.verdict, _WIDTH)]
        if table.rows:
            grid = [list(table.columns), *([_cell(c) for c in row] for row in table.rows)]
            widths = [max(map(len, column)) for column in zip(*grid)]
            grid.insert(1, ["-" * width for width in widths])
            lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in grid)
            blocks.append("\n".join(lines))
        if table.notes:
            notes = (textwrap.fill(f"- {n}", _WIDTH, subsequent_indent="  ") for n in table.notes)
            blocks.append("\n".join(notes))
        return "\n\n".join(filter(None, [*blocks, table.code]))

    def _repr_html_(self) -> str:
        def tags(tag: str, cells: Sequence[object]) -> str:
            style = 'style="text-align:left"'
            return "".join(f"<{tag} {style}>{html.escape(_cell(c))}</{tag}>" for c in cells)

        table = self.table()
        body = "".join(f"<tr>{tags('td', row)}</tr>" for row in table.rows)
        grid = f"<table><tr>{tags('th', table.columns)}</tr>{body}</table>" if body else ""
        code = tags("pre", [table.code]) if table.code else ""
        # The two classes stop MathJax from reading dollar signs in site names.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{tags("p", [table.verdict])}'
            f"{grid}<ul>{tags('li', table.notes)}</ul>{code}</div>"
        )


def show(value: float, spread: float) -> str:
    """`value`, with enough digits to tell it from others that are `spread` away."""
    with np.errstate(all="ignore"):
        extra = np.clip(np.nan_to_num(np.log10(np.abs(value) / spread)), 0, 13)
    return f"{value:.{3 + int(extra)}g}"
