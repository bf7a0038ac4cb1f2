"""The site: `sphinx-build -W docs build/site`."""

import inspect
import os
import sys
from importlib.metadata import version as version_of
from pathlib import Path
from typing import Any

import jupytext

sys.path.insert(0, str(Path(__file__).parent))
import pages
import reference

project, release = "reparam", version_of("reparam")
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "literal"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autosummary_generate = False
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"
copybutton_exclude = ".gp, .go"
html_theme = "furo"
html_title = "reparam"
html_show_copyright = False


def complete(app: Any, name: str, source: list[str]) -> None:
    """Give the reference its entries, and each lesson a notebook to download."""
    if name == "reference":
        source[0] += reference.entries()
    elif script := pages.SCRIPTS.get(Path(name).name):
        notebook = Path(app.doctreedir) / f"{script.stem}.ipynb"
        jupytext.write(jupytext.read(script), notebook)
        path = Path(os.path.relpath(notebook, app.srcdir)).as_posix()
        link = f"{{download}}`{notebook.name} </{path}>`"
        source[0] = source[0].replace("#notebooks).", f"#notebooks): {link}.", 1)


def is_internal(app: Any, what: str, name: str, member: Any, skip: bool, options: Any) -> bool:
    """A method is for users if it describes its arguments or its result."""
    text = inspect.getdoc(member) or ""
    if isinstance(member, property):
        return skip or name in ("label", "trusted")
    return skip or not ("Args:" in text or "Returns:" in text)


def setup(app: Any) -> None:
    app.connect("source-read", complete)
    app.connect("autodoc-skip-member", is_internal)
