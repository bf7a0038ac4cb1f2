"""A graph's variable as a Python expression, in the user's own names."""

import ast
from collections.abc import Mapping

import numpy as np

from reparam.diagnostics.audit.tracing.graph import Graph

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "dot_general": "@",
    "ge": ">=", "gt": ">", "le": "<=", "lt": "<", "eq": "==", "ne": "!=",
}  # fmt: skip
_FUNCTIONS = (
    "exp", "expm1", "log", "log1p", "logaddexp", "sqrt", "cbrt", "abs", "sign", "sin", "cos", "tan",
    "sinh", "cosh", "tanh", "asinh", "atanh", "asin", "acos", "atan", "atan2",
)  # fmt: skip
_SPECIAL = ("logit", "erf", "erfc", "ndtr", "ndtri")
_FORMS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _OPERATORS.items()},
    **{op: f"jnp.{op}({{all}})" for op in _FUNCTIONS},
    **{op: f"jax.scipy.special.{op}({{0}})" for op in _SPECIAL},
    **dict.fromkeys(("broadcast_in_dim", "convert_element_type", "squeeze"), "{0}"),
    "neg": "-{0}", "integer_pow": "{0} ** {y}", "square": "{0} ** 2", "rsqrt": "{0} ** -0.5",
    "select_n": "jnp.where({0}, {2}, {1})", "logistic": "jax.nn.sigmoid({0})",
    "max": "jnp.maximum({all})", "min": "jnp.minimum({all})", "cumsum": "jnp.cumsum({0}, {axis})",
    "reduce_sum": "jnp.sum({0}, {axes})", "reduce_max": "jnp.max({0}, {axes})",
    "transpose": "jnp.transpose({0}, {permutation})", "reshape": "jnp.reshape({0}, {new_sizes})",
    "concatenate": "jnp.hstack([{all}])", "stack": "jnp.stack([{all}], {axis})",
}  # fmt: skip
_LONGEST = 400


class UnwritableError(Exception):
    """The variable has no short expression."""


def number(value: np.ndarray) -> str:
    """The shortest digits that give this float."""
    return f"({str(value[()]).removesuffix('.0')})"


def write(graph: Graph, var: int, names: Mapping[int, str]) -> str:
    """An operand: the expression is in brackets unless it is a name. It may be inexact."""
    if var in names:
        return names[var]
    if var in graph.constants and graph.size(var) == 1:
        return number(graph.constants[var].reshape(()))
    node = graph.producers.get(var)
    if (
        node is None
        or (node.op not in {*_FORMS, "slice", "gather"})
        or len(graph.ancestors([var], names.__contains__)) > 60
    ):
        raise UnwritableError
    if node.op == "squeeze" and graph.op(node.inputs[0]) == "slice":
        return _subscript(graph, node.inputs[0], names, node.params["dimensions"])
    if node.op == "slice":
        return _subscript(graph, var, names, ())
    if node.op == "gather":
        # The user's index is the first named value behind those that JAX has made of it.
        index = max(graph.ancestors(node.inputs[1:], names.__contains__) & names.keys(), default=-1)
        if index < 0:
            raise UnwritableError
        return f"{write(graph, node.inputs[0], names)}[{names[index]}]"
    operands = [write(graph, own, names) for own in node.inputs]
    if node.op == "select_n" and len(operands) != 3:
        raise UnwritableError
    if node.op == "logaddexp" and "(0)" in operands:
        return f"jax.nn.softplus({operands[operands.index('(0)') - 1]})"
    text = _FORMS[node.op].format(*operands, all=", ".join(operands), **node.params)
    if len(text) > _LONGEST:
        raise UnwritableError
    return f"({text})"


def _subscript(graph: Graph, var: int, names: Mapping[int, str], dropped: tuple[int, ...]) -> str:
    node = graph.producers[var]
    ends = zip(
        node.params["start_indices"], node.params["limit_indices"], graph.shapes[node.inputs[0]]
    )
    parts = [
        str(a) if i in dropped else f"{a or ''}:{b - size or ''}"
        for i, (a, b, size) in enumerate(ends)
    ]
    return f"{write(graph, node.inputs[0], names)}[{', '.join(parts)}]"


class _Simplify(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return (
            node.right if isinstance(node.op, ast.Mult) and ast.unparse(node.left) == "1" else node
        )

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        is_undone = ast.unparse(node).startswith("jnp.log(jnp.exp(") and isinstance(
            node.args[0], ast.Call
        )
        return node.args[0].args[0] if is_undone else node  # type: ignore[attr-defined]


def tidy(expression: str) -> str:
    """Without needless brackets, ones and logarithms."""
    tree = _Simplify().visit(ast.parse(expression, mode="eval"))
    return ast.unparse(tree).replace("+ -", "- ")


def with_abs(expression: str) -> str:
    """With the absolute value in each logarithm."""
    tree, absolute = ast.parse(expression), ast.parse("jnp.abs", mode="eval").body
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "jnp.log":
            node.args = [ast.Call(absolute, node.args, [])]
    return ast.unparse(tree)
