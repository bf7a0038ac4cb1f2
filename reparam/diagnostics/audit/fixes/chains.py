"""Naming the elementwise maps that lead from a variable to a value, with their log slopes."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from reparam.diagnostics.audit.fixes.source import UnwritableError, tidy, write
from reparam.diagnostics.audit.tracing.graph import Node
from reparam.diagnostics.audit.tracing.traced import Traced
from reparam.pytree import Shape


class Step(NamedTuple):
    """A map of `x`, with `y` its other operand."""

    name: str
    # The summands of the log of its slope. Those with no latent in them are left out.
    log_slope: tuple[str, ...] = ()
    # What to register on its result, to get `x` back.
    inverse: str = ""


_POWER = Step("a power", ("{y_less_1} * jnp.log({x})", "jnp.log({y})"), "reparam.Power({over_y})")
_SCALE = Step("a scale", ("jnp.log({y})",), "reparam.Affine(0, {over_y})")
_SHIFT = Step("a shift", (), "reparam.Affine(-{y}, 1)")
_SIGMOID = Step("sigmoid", ("jax.nn.log_sigmoid({x})", "jax.nn.log_sigmoid(-{x})"), "'logit'")
_SOFTPLUS = Step("softplus", ("jax.nn.log_sigmoid({x})",), "'softplus'")
_EXPONENTS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3, "integer_pow": None}
# By operation, and by the position of `x` among its operands.
_STEPS = {
    **{(op, 0): _POWER for op in (*_EXPONENTS, "pow")},
    ("exp", 0): Step("exp", ("{x}",), "'log'"),
    ("pow", 1): Step("exp", ("{x} * jnp.log({y})",)),
    ("expm1", 0): Step("expm1", ("{x}",)),
    ("log", 0): Step("log", ("-jnp.log({x})",), "'exp'"),
    ("log1p", 0): Step("log1p", ("-jnp.log1p({x})",)),
    ("logistic", 0): _SIGMOID,
    ("logit", 0): Step("logit", ("-jnp.log({x})", "-jnp.log1p(-{x})")),
    ("logaddexp", 0): _SOFTPLUS, ("logaddexp", 1): _SOFTPLUS,
    ("tanh", 0): Step("tanh", ("-2 * jnp.logaddexp({x}, -{x})",)),
    ("sinh", 0): Step("sinh", ("jnp.logaddexp({x}, -{x})",)),
    ("asinh", 0): Step("asinh", ("-0.5 * jnp.log1p({x} ** 2)",)),
    ("ndtr", 0): Step("the normal CDF", ("-0.5 * {x} ** 2",), "'probit'"),
    ("mul", 0): _SCALE, ("mul", 1): _SCALE,
    ("div", 0): Step("a scale", ("-jnp.log({y})",), "reparam.Affine(0, {y})"),
    ("div", 1): Step("a reciprocal", ("jnp.log({y})", "-2 * jnp.log({x})")),
    ("add", 0): _SHIFT, ("add", 1): _SHIFT,
    ("sub", 0): Step("a shift", (), "reparam.Affine({y}, 1)"),
    ("sub", 1): Step("a reflection", (), "reparam.Affine({y}, -1)"),
    ("neg", 0): Step("a reflection", (), "reparam.Affine(0, -1)"),
    ("cumsum", 0): Step("a running sum"),
}  # fmt: skip
_REARRANGING = {
    "reshape", "broadcast_in_dim", "squeeze", "transpose", "slice", "gather", "concatenate",
    "stack", "select_n", "convert_element_type", "unstack", "split",
}  # fmt: skip


class Chain(NamedTuple):
    """The maps in words, the summands of the term with their shapes, and the transforms for it."""

    words: str
    summands: list[tuple[str, Shape]]
    transforms: str


def _steps(traced: Traced, start: int, var: int) -> Iterator[tuple[Step, Node, int]]:
    """From the value back to the variable."""
    graph = traced.graph
    while var != start and traced.latents_of(var):
        node = graph.producers[var]
        real = (i for i, own in enumerate(node.inputs) if graph.is_real(own))
        if not (moving := [i for i in real if start in graph.ancestors([node.inputs[i]])]):
            raise UnwritableError
        # In an autoregression, the second operand lies below the diagonal.
        is_step = (node.op, moving[0]) in _STEPS and (len(moving) == 1 or node.op == "sub")
        if is_step:
            yield _STEPS[node.op, moving[0]], node, moving[0]
        elif node.op not in _REARRANGING:
            raise UnwritableError
        var = node.inputs[moving[0]]


def find_chain(traced: Traced, start: int, value: int, names: Mapping[int, str]) -> Chain:
    """The chain from the variable `start` to `value`, in these names."""
    graph, words, layers = traced.graph, list[str](), list[str | None]()
    summands: list[tuple[str, Shape]] = []
    for step, node, position in reversed(list(_steps(traced, start, value))):
        operands = dict(zip("xy", (node.inputs[position], *node.inputs[1 - position :][:1])))
        number = graph.constants.get(
            operands.get("y", -1), node.params.get("y", _EXPONENTS.get(node.op))
        )
        numbers = {}
        if np.size(number) == 1 and number is not None:
            y = float(str(np.reshape(number, ())[()]))
            numbers = {"y": y, "y_less_1": y - 1, "over_y": 1 / (y or np.nan)}
        fields = {key: f"({own:.9g})" for key, own in numbers.items()}
        is_known = step.inverse and (numbers or "y" not in operands)
        layers.insert(0, step.inverse.format(**fields) if is_known else None)
        words += [step.name] * (words[-1:] != [step.name])
        for form in step.log_slope:
            used = {key: var for key, var in operands.items() if "{" + key in form}
            if traced.latents_of(*used.values()):
                own = {
                    key: write(graph, var, names) for key, var in used.items() if key not in fields
                }
                text = form.format_map({"y_less_1": f"({own.get('y')} - 1)"} | own | fields)
                shape = np.broadcast_shapes(*(graph.shapes[var] for var in used.values()))
                # Box and Cox divide by the power that their slope gains.
                if (text[1:], shape) in summands and text[0] == "-":
                    summands.remove((text[1:], shape))
                else:
                    summands.append((text, shape))
    entry = ", ".join(map(str, layers)) if all(layers) else ""
    return Chain(
        ", then ".join(words), summands, entry and tidy(f"[{entry}]" if layers[1:] else entry)
    )
