import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reparam.rerolling import rerolled
from tests.helpers import close

OPERATIONS = [
    lambda a, b, c: a + b,
    lambda a, b, c: a * c - b,
    lambda a, b, c: jnp.sin(a) / (2 + jnp.cos(b)),
    lambda a, b, c: jnp.where(a > b, a, c),
    lambda a, b, c: jax.nn.softplus(a) ** 2,
    lambda a, b, c: jnp.tanh(jnp.concatenate([a[None], b[None]])) @ np.array([c, 1.0]),
    lambda a, b, c: jax.lax.cond(a > 0, jnp.sqrt, jnp.square, a),
    lambda a, b, c: jax.lax.scan(lambda x, y: (x * y, None), a, jnp.full(2, b))[0],
    lambda a, b, c: (a > 0).astype(int) + (b > 0) + a,
]


def both(fn, x):
    closed = jax.make_jaxpr(fn)(x)
    return closed, rerolled(closed)


def run(closed, x):
    return jax.jit(lambda x: jax.core.eval_jaxpr(closed.jaxpr, closed.consts, x))(x)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(0, 2**32), st.integers(12, 20))
def test_random_loops_keep_their_values_and_gradients(seed, count):
    rng = np.random.default_rng(seed)
    body, order = rng.choice(OPERATIONS, 3), rng.permutation(count)
    data = rng.choice([0.0, 1.0, 0.3, -0.7], count)

    def fn(x):
        parts = [part[0] for part in jnp.split(x, count)]
        results = []
        for i in order:
            value = parts[i]
            for operation in body[: 2 + (i % 5 > 0)]:
                value = operation(value, parts[order[i] if i % 2 else 0], data[i])
            results.append(value)
        return sum(results), (jnp.stack(results), results[3], sum(results[:14]))

    x = rng.normal(size=count).astype(np.float32)
    before, after = both(jax.value_and_grad(fn, has_aux=True), x)
    assert after is not before
    for ours, theirs in zip(run(after, x), run(before, x), strict=True):
        assert ours.dtype == theirs.dtype
        close(ours, theirs, 1e-4)


def test_the_program_does_not_grow_with_the_loop():
    def size(count):
        def fn(x):
            scale, *parts = jnp.split(x, count + 1)
            return sum(
                ((part - np.arange(4.0) * i) ** 2 / scale).sum() for i, part in enumerate(parts)
            )

        before, after = both(jax.grad(fn), np.ones(count + 1))
        return len(before.jaxpr.eqns), len(after.jaxpr.eqns)

    (_, few), (unrolled, many) = size(20), size(200)
    assert many < 1.5 * few < unrolled / 20
