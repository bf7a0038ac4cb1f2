"""The sparse log-determinant against a dense one by autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import factor, sample

from reparam import audit
from reparam.diagnostics.audit.tracing.flatten import flatten
from tests.diagnostics.audit.corpus import flat
from tests.helpers import KEY


@pytest.mark.slow
@settings(max_examples=6)
@given(st.sampled_from([5, 70, 200]), st.integers(0, 4), st.booleans(), st.integers(0, 99))
def test_a_banded_map_in_any_order(size, band, wraps, seed):
    rng = np.random.default_rng(seed)
    order, weights = rng.permutation(size), rng.uniform(0, 0.2, (band, size))
    weights *= wraps | (np.arange(size) > np.arange(band)[:, None])

    def forward(u):
        mixed = u + sum(w * jnp.tanh(jnp.roll(u, i + 1)) for i, w in enumerate(weights))
        return jnp.sinh(mixed)[order]

    def model(multiple):
        u = flat("u", shape=(size,))
        sample("x", dist.Normal(), obs=forward(u))
        factor("term", multiple * jnp.linalg.slogdet(jax.jacfwd(forward)(u))[1])

    assert audit(KEY, model, model_args=(1,)).ok
    assert [f.kind for f in audit(KEY, model, model_args=(-1,)).findings] == ["wrong_sign"]


def test_a_graph_runs_a_float32_program_in_float64():
    def fn(x):
        last, steps = jax.lax.scan(lambda c, y: (c * x[0] + y, c), 1.0, x, reverse=True)
        doubled = jax.lax.while_loop(lambda v: v < 5, lambda v: 2 * v, x[1])
        chosen = jax.lax.cond(x[2] > 0, jnp.sin, jnp.cos, x[2])
        solved = jnp.linalg.solve(jnp.eye(3) + jnp.outer(x, x), x)
        return last + steps + doubled + chosen + solved + jax.nn.softplus(x)

    graph, x = flatten(jax.make_jaxpr(fn)(jnp.ones(3))), [0.3, 0.7, 1.1]
    with jax.enable_x64():
        (found,) = graph.call(True, jnp.array(x))
        np.testing.assert_allclose(found, fn(jnp.array(x)), 1e-13)
