"""Two rules of the design, read from the source. `lint-imports` holds the order of the layers."""

import ast
import re
from pathlib import Path

import pytest

import reparam

ROOT = Path(reparam.__file__).parent
SOURCES = {p.relative_to(ROOT).as_posix(): ast.parse(p.read_text()) for p in ROOT.rglob("*.py")}
# Below `model`, a log-determinant belongs to a distribution. An audit only measures others' terms.
ABOUT_MODELS = re.compile("model|target|transport|sampler|tuning|inference|diagnostics/(?!audit)")
# NumPyro spells these with an underscore, and documents them.
PUBLIC = {"_replace", "_asdict", "_make", "_fields", "_inverse"}


def mentions(node, pattern):
    names = (getattr(n, "id", None) or getattr(n, "attr", "") for n in ast.walk(node))
    return any(re.search(pattern, name) for name in names)


def adds_a_jacobian(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Add | ast.Sub):
            sides = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
            density = "log_density|log_prob|^log_prior|^prior$|log_q|^total$|^exact$"
            if any(
                mentions(a, "log_det|log_jacobian") and mentions(b, density)
                for a, b in (sides, sides[::-1])
            ):
                return True
    return False


def private_names(tree):
    """Those that a file reads or imports, and that the package never defines."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("numpyro"):
            yield from (alias.name for alias in node.names if alias.name.startswith("_"))
            continue
        name = ""
        if isinstance(node, ast.Attribute):
            name = node.attr
        elif isinstance(node, ast.Subscript):
            name = str(getattr(node.slice, "value", ""))
        elif isinstance(node, ast.Call) and mentions(node.func, "^(get|getattr|hasattr|index)$"):
            name = next((str(a.value) for a in node.args if isinstance(a, ast.Constant)), "")
        if re.fullmatch("_[a-z][a-z_]+", name) and name not in OURS | PUBLIC:
            yield name


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


OURS = {name for tree in SOURCES.values() for name in defined(tree)}


def test_the_jacobian_is_added_or_dropped_in_one_place():
    files = [n for n, tree in SOURCES.items() if ABOUT_MODELS.match(n) and adds_a_jacobian(tree)]
    assert files == ["model/jacobian.py"]


def test_one_file_touches_numpyros_private_names():
    found = {name: own for name, tree in SOURCES.items() if (own := set(private_names(tree)))}
    assert list(found) == ["model/internals.py"], found


@pytest.mark.parametrize(
    "code", ["msg['_control_flow_done']", "fn._mask", "from numpyro import _x"]
)
def test_a_private_name_would_be_seen(code):
    assert list(private_names(ast.parse(code)))
