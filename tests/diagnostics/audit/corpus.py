"""Hand-written models, each in a sound form and with a fault. They were written for these tests."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.nn import log_sigmoid, sigmoid, softmax, softplus
from numpyro import deterministic, factor, plate, sample
from numpyro.distributions import constraints

Y = np.array([0.6, -1.1, 0.3])
POSITIVE = np.array([0.7, 3.1, 1.9, 8.2, 0.4])
MANY = np.random.default_rng(0).lognormal(size=2000)
MULTIPLES = {None: 1, "missing": 0, "doubled": 2, "wrong_sign": -1, "other": 0.5}


class Case(NamedTuple):
    """`model(term)` calls `term(name, log_det)` for its Jacobian."""

    model: Callable
    fault: str
    site: str
    reference: Callable | None = None
    to_reference: Callable | None = None

    def build(self, fault):
        def term(name, log_det):
            if fault != "missing":
                factor(name, MULTIPLES[fault] * log_det)

        return lambda: self.model(term)


def flat(name, support=constraints.real, shape=()):
    return sample(name, dist.ImproperUniform(support, (), shape))


def observe(scale):
    sample("y", dist.Normal(0, scale), obs=Y)


def precision():
    observe(sample("tau", dist.Gamma(3, 2)) ** -0.5)


def as_scale(term):
    s = flat("s", constraints.positive)
    sample("tau", dist.Gamma(3, 2), obs=s**-2)
    term("f", -3 * jnp.log(s))
    observe(s)


def as_log_in_factor(term):
    u = flat("u")
    tau = deterministic("tau", jnp.exp(u))
    factor("prior", dist.Gamma(3, 2).log_prob(tau))
    term("f", u)
    observe(tau**-0.5)


def as_softplus(term):
    u = flat("u")
    factor("prior", dist.Gamma(3, 2).log_prob(softplus(u)))
    term("f", log_sigmoid(u))
    observe(softplus(u) ** -0.5)


def log_odds(term):
    u = sample("u", dist.Normal().mask(False))
    sample("p", dist.Beta(2, 5), obs=sigmoid(u))
    term("f", log_sigmoid(u) + log_sigmoid(-u))
    sample("k", dist.Binomial(10, logits=u), obs=3)


def rates():
    with plate("i", 200):
        sample("rate", dist.Gamma(2, 1))


def log_rates(term):
    with plate("i", 200):
        u = flat("u")
        sample("rate", dist.Gamma(2, 1), obs=jnp.exp(u))
        term("f", u)


def two_gammas():
    sample("a", dist.Gamma(2, 1))
    sample("b", dist.Gamma(3, 1))


def sum_and_share(term):
    s, p = flat("s", constraints.positive), flat("p", constraints.unit_interval)
    sample("a", dist.Gamma(2, 1), obs=s * p)
    sample("b", dist.Gamma(3, 1), obs=s * (1 - p))
    term("f", jnp.log(s))


def one_of_two(term):
    u, v = flat("u"), flat("v")
    sample("a", dist.Gamma(2, 1), obs=jnp.exp(u))
    sample("b", dist.Gamma(3, 1), obs=jnp.exp(v))
    factor("first", u)
    term("second", v)


def hierarchy():
    mu, tau = sample("mu", dist.Normal()), sample("tau", dist.HalfCauchy(1))
    with plate("i", 3):
        sample("y", dist.Normal(sample("theta", dist.Normal(mu, tau)), 1), obs=Y)


def standardized(term):
    mu, log_tau = sample("mu", dist.Normal()), flat("log_tau")
    sample("tau", dist.HalfCauchy(1), obs=jnp.exp(log_tau))
    term("f", log_tau)
    with plate("i", 3):
        theta = deterministic("theta", mu + jnp.exp(log_tau) * sample("z", dist.Normal()))
        sample("y", dist.Normal(theta, 1), obs=Y)


def centered_by_residual(term):
    mu, tau = sample("mu", dist.Normal()), sample("tau", dist.HalfCauchy(1))
    theta = flat("theta", shape=(3,))
    sample("z", dist.Normal(), obs=(theta - mu) / tau)
    term("f", -3 * jnp.log(tau))


def box_cox(data):
    def model(term):
        power, mu = sample("power", dist.Uniform(0.1, 2)), sample("mu", dist.Normal())
        sample("z", dist.Normal(mu, 1), obs=(data**power - 1) / power)
        term("f", (power - 1) * np.log(data).sum())

    return model


def residuals(term):
    mu, sigma = sample("mu", dist.Normal()), sample("sigma", dist.HalfNormal())
    sample("r", dist.Normal(), obs=(Y - mu) / sigma)
    term("f", -3 * jnp.log(sigma))


def proportions():
    sample("p", dist.Dirichlet(np.array([2.0, 3.0, 4.0])))


def log_ratios(term):
    p = softmax(jnp.append(flat("u", shape=(2,)), 0.0))
    sample("p", dist.Dirichlet(np.array([2.0, 3.0, 4.0])), obs=p)
    term("f", jnp.log(p).sum())


def below_top():
    sample("x", dist.Uniform(0, sample("top", dist.Uniform(1, 3))))


def fraction_of_top(term):
    top = sample("top", dist.Uniform(1, 3))
    sample("x", dist.Uniform(0, top), obs=top * flat("share", constraints.unit_interval))
    term("f", jnp.log(top))


def beside_a_hidden_likelihood(term):
    u, mu = flat("u"), sample("mu", dist.Normal())
    sample("sigma", dist.HalfNormal(), obs=jnp.exp(u))
    term("f", u)
    factor("likelihood", dist.Normal(mu, jnp.exp(u)).log_prob(Y).sum())


def far_data():
    sample(
        "y",
        dist.Normal(sample("mu", dist.Normal(0, 100)), sample("sigma", dist.HalfNormal())),
        obs=MANY + 240,
    )


def far_data_on_log_scale(term):
    mu, u = sample("mu", dist.Normal(0, 100)), flat("u")
    sample("sigma", dist.HalfNormal(), obs=jnp.exp(u))
    term("f", u)
    sample("y", dist.Normal(mu, jnp.exp(u)), obs=MANY + 240)


def increasing(term):
    u = flat("u", shape=(4,))
    sample("cuts", dist.Normal(0, 5), obs=jnp.cumsum(jnp.exp(u)))
    term("f", u.sum())


CASES = {
    "scale": Case(as_scale, "missing", "s"),
    "scale, twice": Case(as_scale, "doubled", "s"),
    "scale, reference": Case(as_scale, "wrong_sign", "tau", precision),
    "prior in a factor": Case(as_log_in_factor, "missing", "tau", precision),
    "to_reference": Case(
        as_softplus, "doubled", "tau", precision, lambda v: {"tau": softplus(v["u"])}
    ),
    "log odds": Case(log_odds, "wrong_sign", "u"),
    "log odds, half": Case(log_odds, "other", "u"),
    "plate": Case(log_rates, "missing", "u"),
    "plate, reference": Case(log_rates, "other", "rate", rates),
    "two sites": Case(sum_and_share, "missing", "s"),
    "two sites, reference": Case(sum_and_share, "doubled", "a", two_gammas),
    "one of two": Case(one_of_two, "missing", "v"),
    "one of two, reference": Case(one_of_two, "wrong_sign", "b", two_gammas),
    "non-centered": Case(standardized, "missing", "tau", hierarchy),
    "residual prior": Case(centered_by_residual, "missing", "theta"),
    "box-cox": Case(box_cox(POSITIVE), "missing", "power"),
    "box-cox, large": Case(box_cox(MANY), "wrong_sign", "power"),
    "scaled data": Case(residuals, "doubled", "sigma"),
    "simplex": Case(log_ratios, "missing", "u"),
    "simplex, reference": Case(log_ratios, "doubled", "p", proportions),
    "latent bound": Case(fraction_of_top, "missing", "x", below_top),
    "hidden likelihood": Case(beside_a_hidden_likelihood, "missing", "u"),
    "huge likelihood": Case(far_data_on_log_scale, "missing", "sigma", far_data),
    "triangular": Case(increasing, "wrong_sign", "u"),
}
