"""From a jaxpr to a `Graph`. Nested calls are inlined, and repeated work is merged."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from reparam.diagnostics.audit.tracing.control_flow import add_cond, add_scan, add_while
from reparam.diagnostics.audit.tracing.graph import Graph, Like, Mark, cast, widened
from reparam.pytree import Array

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
# Kept as one node, so that a fix can name them.
_WHOLE = {"ndtr", "log_ndtr", "slogdet"}
_COPIES = {"name", "stop_gradient", "copy", "optimization_barrier"}
_FOREIGN = {"pure_callback", "io_callback", "ffi_call"}
# JAX keeps some functions, such as `custom_root`, as one operation with its types fixed.
_SEALED = "call_hi_primitive"
# The derivative of a solver's steps is not that of its solution.
_SOLVING = {"while", "scan", _SEALED} | _FOREIGN


def flatten(closed: Any) -> Graph:
    """The graph of a closed jaxpr."""
    graph = Graph(_like(closed.jaxpr.invars))
    graph.outputs = _Builder(graph).inline(closed, graph.inputs)
    return graph


def _like(variables: Sequence[Any]) -> list[Like]:
    return [(var.aval.shape, var.aval.dtype) for var in variables]


def _operations(jaxpr: Any) -> set[str]:
    inner = (_operations(sub) for eqn in jaxpr.eqns for sub in jaxprs_in_params(eqn.params))
    return {eqn.primitive.name for eqn in jaxpr.eqns}.union(*inner)


def _bind(eqn: Any, params: Any, inputs: Sequence[Array]) -> list[Array]:
    result = eqn.primitive.bind(*inputs, **params)
    return result if eqn.primitive.multiple_results else [result]


def _bind_widened(eqn: Any, wide: bool, *inputs: Array) -> list[Array]:
    return _bind(eqn, {key: widened(value, wide) for key, value in eqn.params.items()}, inputs)


def _bind_as_traced(eqn: Any, x64: bool, wide: bool, *inputs: Array) -> list[Array]:
    narrow = [cast(x, var.aval.dtype) for x, var in zip(inputs, eqn.invars)]
    with jax.enable_x64(x64):
        results = _bind(eqn, eqn.primitive.get_bind_params(eqn.params), narrow)
    return [cast(x, widened(x.dtype, wide)) for x in results]


def _bind_foreign(eqn: Any, x64: bool, wide: bool, *inputs: Array) -> list[Array]:
    """Code outside JAX has no forward derivative. NaN says so, where JAX would raise."""
    call = jax.custom_jvp(partial(_bind_as_traced, eqn, x64, wide))
    call.defjvp(lambda x, _: (outputs := call(*x), [own * jnp.nan for own in outputs]))
    return call(*inputs)


class _Builder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.known = graph, dict[Any, list[int]]()

    def inline(self, closed: Any, inputs: list[int]) -> list[int]:
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.invars, inputs))
        known |= {v: self.constant(x, v.aval) for v, x in zip(jaxpr.constvars, closed.consts)}

        def read(var: Any) -> int:
            return self.constant(var.val, var.aval) if isinstance(var, Literal) else known[var]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self.equation(eqn, [read(v) for v in eqn.invars])))
        return [read(var) for var in jaxpr.outvars]

    def constant(self, value: Any, aval: Any) -> int:
        if isinstance(aval.dtype, np.dtype):
            value = np.array(np.asarray(value), aval.dtype)
            # Equal arrays are the same data. Equal numbers may be a coincidence.
            key = (value.shape, value.dtype, value.tobytes())
            if value.size > 1 and key in self.known:
                return self.known[key][0]
            self.known[key] = [len(self.graph.shapes)]
        self.graph.constants[var := self.graph.new(aval.shape, aval.dtype)] = value
        return var

    def equation(self, eqn: Any, inputs: list[int]) -> list[int]:
        graph, op, params, like = self.graph, eqn.primitive.name, eqn.params, _like(eqn.outvars)
        if op == "name" and isinstance(params["name"], Mark):
            return [graph.mark(params["name"], inputs[0])]
        if op in _COPIES or (op == "convert_element_type" and like == [graph.like(inputs[0])]):
            return inputs
        if op in _CALLS and params.get("name") not in _WHOLE:
            return self.inline(params[_CALLS[op]], inputs)
        if op == "custom_linear_solve":
            sizes = params["const_lengths"]
            start = sizes.matvec + sizes.vecmat
            own = inputs[start : start + sizes.solve] + inputs[sum(sizes) :]
            return self.inline(params["jaxprs"].solve, own)
        if op == "scan":
            return add_scan(graph, flatten(params["jaxpr"]), inputs, like, params)
        if op == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            test, body = flatten(params["cond_jaxpr"]), flatten(params["body_jaxpr"])
            return add_while(graph, test, body, inputs, like, params)
        if op == "cond":
            return add_cond(graph, list(map(flatten, params["branches"])), inputs, like)
        nested = list(jaxprs_in_params(params))
        numbers = (graph.constants.get(var) if graph.size(var) == 1 else None for var in inputs)
        operands = tuple(
            (str(x.tolist()), x.dtype) if isinstance(x, np.ndarray) else var
            for var, x in zip(inputs, numbers)
        )
        plain = {key: x for key, x in params.items() if "jaxpr" not in key}
        key = (op, operands, tuple(map(id, nested)), repr(plain))
        if key not in self.known or op == _SEALED:
            self.known[key] = self.node(eqn, nested, inputs)
        return self.known[key]

    def node(self, eqn: Any, nested: list[Any], inputs: list[int]) -> list[int]:
        op, params, like = eqn.primitive.name, eqn.params, _like(eqn.outvars)
        if op == "jit" or (op == "custom_jvp_call" and not _operations(*nested) & _SOLVING):
            inner = flatten(params["jaxpr" if op == "jit" else "call_jaxpr"])
            name, narrow = (
                nested[0].debug_info.func_name.lstrip("_"),
                inner.is_narrow(inner.outputs),
            )
            return self.graph.add(name, inputs, like, inner.call, narrow=narrow)
        dtypes = (var.aval.dtype for var in (*eqn.invars, *eqn.outvars))
        is_complex = any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes)
        narrow = bool(nested) or is_complex or op in {"bitcast_convert_type", _SEALED, *_FOREIGN}
        bind = _bind_foreign if op in _FOREIGN else _bind_as_traced
        apply = partial(bind, eqn, jax.enable_x64.value) if narrow else partial(_bind_widened, eqn)
        # Special functions cut a float in two by its bits, which loses nothing.
        narrow &= op != "bitcast_convert_type"
        return self.graph.add(op, inputs, like, apply, params=params, narrow=narrow)
