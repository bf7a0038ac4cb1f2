"""The sparse factor and its gradient, against dense linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from reparam.transport.joint.ordering import Places, cheapest_plan

pytestmark = pytest.mark.usefixtures("x64")
SIZE, EXTRA = 12, 2


def random_precision(rng, size=SIZE, density=0.2):
    links = np.tril(rng.normal(size=(size, size)) * (rng.random((size, size)) < density), -1)
    return links + links.T + np.diag(0.1 + np.abs(links + links.T).sum(1))


def plan_for(matrix):
    roots = np.sqrt(np.diag(matrix))
    graph = sparse.csr_array(1.0 * (matrix != 0) - np.eye(len(matrix)))
    return cheapest_plan(graph, sparse.csr_array(matrix / np.outer(roots, roots)), EXTRA)


def factoring(plan):
    """From a reordered matrix with its extra rows to the factor."""
    places = Places(plan, EXTRA)
    rows, columns = np.tril_indices(places.size + EXTRA, m=places.size)
    kept = (at := places(rows, columns)) >= 0

    def factor(whole):
        vector = jnp.zeros(places.length).at[at[kept]].set(whole[rows[kept], columns[kept]])
        return places.elimination().factor(vector)

    return factor


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(0, 1000), st.sampled_from([0, 1, 7, SIZE]))
def test_the_factor_and_its_gradient_are_those_of_a_dense_one(seed, columns):
    rng = np.random.default_rng(seed)
    plan = plan_for(matrix := random_precision(rng))._replace(sparse=columns)
    whole = np.vstack([matrix[plan.order][:, plan.order], rng.normal(size=(EXTRA, SIZE))])
    y, factor, pattern = rng.normal(size=SIZE), factoring(plan), np.tril(whole != 0)

    def ours(whole):
        lower, rows = factor(whole)
        return jnp.hstack([lower.solve_transposed(y + rows[0]), *rows, lower.log_det])

    def dense(whole):
        lower = jnp.linalg.cholesky(jnp.tril(whole[:SIZE]) + jnp.tril(whole[:SIZE], -1).T)
        rows = jnp.linalg.solve(lower, whole[SIZE:].T).T
        x = jnp.linalg.solve(lower.T, y + rows[0])
        return jnp.hstack([x, *rows, jnp.log(jnp.diag(lower)).sum()])

    (value, slopes), (truth, true_slopes) = (
        jax.jit(lambda x, f=f: (f(x), jax.jacrev(f)(x)))(whole) for f in (ours, dense)
    )
    np.testing.assert_allclose(value, truth, atol=1e-9)
    np.testing.assert_allclose(slopes * pattern, true_slopes * pattern, atol=1e-8)


@pytest.mark.parametrize("columns", [0, 6, SIZE])
def test_an_indefinite_matrix_with_no_fill_still_gives_a_bijection(columns):
    rng = np.random.default_rng(0)
    matrix = random_precision(rng, density=0.4) * (1 - 0.9 * np.eye(SIZE))
    assert np.linalg.eigvalsh(matrix)[0] < 0
    pattern = sparse.csc_array(np.tril(matrix != 0, -1))
    plan = plan_for(matrix)._replace(order=np.arange(SIZE), pattern=pattern, sparse=columns)
    lower, _ = factoring(plan)(np.vstack([matrix, np.ones((EXTRA, SIZE))]))
    y = rng.normal(size=SIZE)
    np.testing.assert_allclose(lower.times_transposed(lower.solve_transposed(y)), y, atol=1e-9)
    jacobian = jax.jacrev(lower.solve_transposed)(y)
    np.testing.assert_allclose(np.linalg.slogdet(jacobian)[1], -lower.log_det, atol=1e-9)


def shuffled(links, rng):
    """A graph's Laplacian plus data, with its nodes in any order, and an intercept."""
    order = rng.permutation(len(links))
    matrix = (np.diag(links.sum(1) + 1.0) - links)[order][:, order]
    ones = np.ones((len(links), 1))
    return np.block([[matrix, ones], [ones.T, len(links) + 1.0]])


def test_cost_follows_the_structure():
    rng = np.random.default_rng(0)
    chain = np.eye(40, k=1) + np.eye(40, k=-1)
    series = plan_for(shuffled(np.eye(1600, k=1) + np.eye(1600, k=-1), rng))
    assert series.complete
    assert series.pattern.nnz < 2 * 1600
    assert series.order[-1] == 1600
    grid = plan_for(shuffled(np.kron(chain, np.eye(40)) + np.kron(np.eye(40), chain), rng))
    assert not grid.complete
    assert grid.pattern.nnz < 7 * 1600
    assert plan_for(random_precision(rng, 60, density=1)).sparse == 0
    # Many effects that are independent given a few others.
    crossed = np.eye(540) * 100
    crossed[:40] += (links := rng.random((40, 540)) < np.where(np.arange(540) < 40, 1, 0.1))
    crossed[:, :40] += links.T
    plan = plan_for(crossed)
    assert (plan.order[:450] >= 40).all()
    assert 30 < 540 - plan.sparse < 80
