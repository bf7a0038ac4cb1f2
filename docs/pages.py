"""Runs lessons, and writes their pages and figures: `python docs/pages.py [NAME ...]`.

A lesson's script in `examples/` is its one source. A code cell's title describes its figures.
"""

import io
import os
import re
import sys
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from pathlib import Path

import jupytext

DOCS = Path(__file__).resolve().parent
SCRIPTS = {p.stem: p for p in sorted(DOCS.parent.glob("examples/*.py")) if p.stem != "quickstart"}


def page_of(name: str) -> Path:
    """Where a script's page is."""
    return DOCS / ("" if name == "tutorial" else "lessons") / f"{name}.md"


def render(name: str, run: Callable[[str], str]) -> str:
    """The page, with what `run` says that each code cell prints."""

    def link(path: Path) -> str:
        return Path(os.path.relpath(path, page_of(name).parent)).as_posix()

    first, *cells = jupytext.read(SCRIPTS[name], fmt="py:percent").cells
    title, introduction = first.source.split("\n\n", 1)
    source = (
        f"This page is made from [`examples/{name}.py`]({link(SCRIPTS[name])}), which runs as a "
        f"script or [as a notebook]({link(DOCS / 'lessons/README.md')}#notebooks)."
    )
    blocks = [title, source, introduction]
    for cell in cells:
        if cell.cell_type == "markdown":
            blocks.append(cell.source)
            continue
        blocks.append(f"```python\n{cell.source}\n```")
        if output := run(cell.source).strip("\n"):
            blocks.append(f"```text\n{output}\n```")
        for figure in re.findall(r'savefig\("(\w+\.png)"', cell.source):
            blocks.append(f"![{cell.metadata.title}]({link(DOCS / 'figures' / figure)})")
    return "\n\n".join(blocks) + "\n"


def write(name: str) -> None:
    """Run a script cell by cell."""
    names = {"__name__": "__main__", "__file__": str(SCRIPTS[name])}

    def run(code: str) -> str:
        with chdir(DOCS / "figures"), redirect_stdout(io.StringIO()) as output:
            exec(compile(code, f"{name}.py", "exec"), names)
        return re.sub(r" +$", "", output.getvalue(), flags=re.M)

    page_of(name).write_text(render(name, run), encoding="utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:] or SCRIPTS:
        write(name)
