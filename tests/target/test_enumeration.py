from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import reparam
from reparam import ReparamError
from reparam.target import Target
from reparam.target.latents import SetLatents
from tests.helpers import KEY, close

Y = np.array([0.3, 2.2, 1.4])


def exact(model):
    target = Target.of(model)
    target.require_exact("this test")
    return jax.jit(target.log_density)(jnp.array([0.4])) - stats.norm.logpdf(0.4)


def mixture(mean):
    def model():
        mu, shift = sample("mu", dist.Normal()), sample("shift", dist.Bernoulli(0.2))
        with plate("row", 3):
            z = sample("z", dist.Categorical(np.array([0.3, 0.7])))
            sample("y", dist.Normal(mu + shift + mean(z)), obs=Y)

    return model


def test_a_mixture_with_a_global_switch():
    def given(shift):
        return np.log(stats.norm.pdf(Y[:, None], 0.4 + shift + np.array([0, 2])) @ [0.3, 0.7]).sum()

    close(
        exact(mixture(lambda z: 2.0 * z)),
        np.logaddexp(np.log(0.8) + given(0), np.log(0.2) + given(1)),
    )


def test_a_hidden_markov_model():
    moves = np.array([[0.9, 0.1], [0.4, 0.6]])

    def model():
        mu = sample("mu", dist.Normal())

        def step(previous, y):
            z = sample("z", dist.Categorical(jnp.asarray(moves)[previous]))
            sample("y", dist.Normal(mu + z, jnp.exp(mu * z)), obs=y)
            return z, None

        scan(step, 0, jnp.asarray(Y))

    paths = np.array(list(product((0, 1), repeat=3)))
    steps = np.log(moves[np.pad(paths[:, :-1], ((0, 0), (1, 0))), paths])
    close(
        exact(model),
        special.logsumexp((steps + stats.norm.logpdf(Y, 0.4 + paths, np.exp(0.4 * paths))).sum(1)),
    )


@pytest.mark.parametrize(
    "mean",
    [
        lambda z: jnp.cumsum(z, -1),
        lambda z: z.sum(),
        lambda z: jnp.roll(z, 1, -1),
        lambda z: z[::-1],
    ],
)
def test_code_that_mixes_a_plates_elements(mean):
    with pytest.raises(ReparamError, match=r"Site 'y'.*DiscreteHMCGibbs"):
        exact(mixture(mean))


def test_code_that_cannot_broadcast():
    with pytest.raises(ReparamError, match=r"'z'.*DiscreteHMCGibbs"):
        exact(mixture(lambda z: jnp.eye(3) @ z.reshape(3)))


def test_a_missing_plate():
    def model():
        sample(
            "y",
            dist.Normal(sample("mu", dist.Normal()) + sample("z", dist.Bernoulli(0.5))),
            obs=Y[:2],
        )

    with pytest.raises(ReparamError, match=r"Site 'y'.*numpyro.plate\(..., 2, dim=-1\)"):
        exact(model)


@pytest.mark.parametrize(
    "prior", [dist.Poisson(10.0), dist.Geometric(0.2), dist.Multinomial(3, np.ones(2) / 2)]
)
def test_no_list_of_values(prior):
    with pytest.raises(ReparamError, match=r"Site 'n'.*DiscreteHMCGibbs"):
        exact(lambda: sample("mu", dist.Normal(sample("n", prior).sum())))


def test_a_bound_that_depends_on_a_discrete_latent():
    with pytest.raises(ReparamError, match=r"Site 'x'.*bounds depend"):
        exact(lambda: sample("x", dist.Uniform(0, 1.0 + sample("z", dist.Bernoulli(0.5)))))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_continuous_scan_beside_a_discrete_latent(reverse):
    def model():
        def step(previous, y):
            x = sample("x", dist.Normal(previous))
            sample("y", dist.Normal(x), obs=y)
            return x, None

        scan(step, 0.0, jnp.asarray(Y), reverse=reverse)
        sample("w", dist.Normal(sample("z", dist.Bernoulli(0.3))), obs=1.0)

    target, u = Target.of(model), np.array([0.1, 0.5, -0.4])
    target.require_exact("this test")

    @jax.jit
    def run(u):
        handler = SetLatents(target.layout, u)
        return target.evaluate(handler), handler.vector("u"), target.log_joint(target.constrain(u))

    density, seen, joint = run(u)
    steps = np.diff(u[::-1] if reverse else u, prepend=0)
    expected = stats.norm.logpdf([*steps, *(Y - u)]).sum() + np.log(
        stats.norm.pdf([1, 0]) @ [0.7, 0.3]
    )
    close((density, joint), expected)
    close(seen, u)


def test_a_switching_model_in_a_scan_is_refused():
    def model():
        def step(previous, y):
            z = sample("z", dist.Bernoulli(0.2 + 0.6 * previous))
            sample("y", dist.Normal(sample("x", dist.Normal(2.0 * z))), obs=y)
            return z, None

        scan(step, 0, jnp.asarray(Y[:2]))

    with pytest.raises(ReparamError, match="DiscreteHMCGibbs"):
        reparam.nuts(KEY, model)
