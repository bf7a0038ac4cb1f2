import jax
import numpy as np
from scipy import stats

from reparam.sampler.choices import tree_key


def test_the_choices_along_a_tree_are_uniform_and_independent(tolerance):
    def step(key, _):
        key, *others = jax.random.split(key, 3)
        return key, [jax.random.uniform(other) for other in others]

    # Neighbouring seeds are a harder case than the random ones that the sampler uses.
    seeds = np.stack(np.meshgrid(range(16), range(16)), -1).reshape(-1, 2).astype(np.uint32)
    chain = jax.jit(jax.vmap(lambda seed: jax.lax.scan(step, tree_key(seed), length=1024)[1]))
    first, second = np.asarray(chain(seeds))
    assert stats.kstest(np.ravel([first, second]), "uniform").pvalue > 1e-3
    for a, b in [(first, second), (first[:, 1:], first[:, :-1]), (first[1:], first[:-1])]:
        counts = np.histogram2d(a.ravel(), b.ravel(), 32, [(0, 1)] * 2)[0]
        assert stats.chisquare(counts.ravel()).pvalue > 1e-3
