import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from reparam.transport.joint.sparsity import TooDenseError, find_pattern


def recovered(matrix, rng):
    """The matrix as read from its products, and how many those were."""
    counts = []

    def product(vectors):
        counts.append(len(vectors))
        return vectors @ matrix

    pattern = find_pattern(product, np.zeros(matrix.shape[0], bool), 100, rng)
    return pattern.matrix(product(pattern.seeds).ravel()[pattern.reads]), sum(counts)


@settings(max_examples=40)
@given(st.integers(1, 300), st.floats(0, 4), st.integers(0, 3), st.integers(0, 1000))
def test_any_symmetric_matrix_is_read_exactly(size, links, hubs, seed):
    rng = np.random.default_rng(seed)
    pattern = rng.random((size, size)) < links / size
    pattern[rng.integers(size, size=hubs)] = rng.random((hubs, size)) < 0.7
    half = pattern * rng.normal(size=(size, size)) + np.eye(size)
    np.testing.assert_allclose(recovered(half + half.T, rng)[0].toarray(), half + half.T)


def test_rows_that_sum_to_zero_are_found_with_few_products():
    counts = []
    for size in (200, 20_000):
        differences = sparse.eye_array(size - 1, size) - sparse.eye_array(size - 1, size, k=1)
        matrix = sparse.csr_array(differences.T @ differences)
        found, count = recovered(matrix, np.random.default_rng(0))
        assert abs(found - matrix).max() == 0
        counts.append(count)
    assert counts[1] < 3 * counts[0] < 200


def test_a_large_dense_matrix_is_given_up_soon():
    counts = []

    def product(vectors):
        counts.append(len(vectors))
        return vectors + vectors.sum(1, keepdims=True)

    with pytest.raises(TooDenseError):
        find_pattern(product, np.zeros(20_000, bool), 100, np.random.default_rng(0))
    assert sum(counts) < 150
