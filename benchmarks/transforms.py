"""A gradient through each built-in transform beside one written by hand, and the checks' cost."""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.nn import log_sigmoid, log_softmax, sigmoid
from jax.scipy.special import ndtr
from jax.scipy.stats import norm
from numpyro import handlers
from numpyro.distributions import constraints, transforms
from numpyro.infer import init_to_feasible
from numpyro.infer.util import potential_energy

import reparam
from benchmarks.timing import once, race

REAL = constraints.real


def by_numpyro(transform):
    return lambda u: (x := transform(u), transform.log_abs_det_jacobian(u, x))


def from_logits(logits):
    log_x = log_softmax(logits)
    return jnp.exp(log_x), log_x.sum()


def unwrapped(w):
    window = log_sigmoid(2 * (8 * np.pi - jnp.abs(w))) - np.log(8)
    return jnp.remainder(w + np.pi, 2 * np.pi) - np.pi, window


def exponential_score(u):
    x = -jnp.log(ndtr(-u)) / 2
    return x, norm.logpdf(u) + 2 * x - np.log(2)


def levinson(r):
    x, log_det = r[..., :1], 0.0
    for k in range(1, r.shape[-1]):
        last = r[..., k : k + 1]
        x = jnp.concatenate([x - last * x[..., ::-1], last], -1)
        log_det += (k + 1) // 2 * jnp.log1p(-last) + k // 2 * jnp.log1p(last)
    return x, log_det


def cubic(x):
    return x + x**3


def newton(y):
    """Eight steps are enough for these values alone."""

    def solve(f, x):
        return jax.lax.fori_loop(0, 8, lambda _, x: x - f(x) / (1 + 3 * x**2), x)

    x = jax.lax.custom_root(lambda x: cubic(x) - y, y, solve, lambda g, t: t / g(jnp.ones_like(t)))
    return x, -jnp.log(1 + 3 * x**2)


def inverse(y):
    x = jnp.linalg.inv(y)
    return (x + x.T) / 2, -(len(y) + 1) * jnp.linalg.slogdet(y)[1]


def cases(n, side):
    """By name: the transform, the prior, the new support, and by hand the value and log|det|."""
    gamma, beta, normal = (
        d.expand([n]).to_event(1)
        for d in (dist.Gamma(3.0, 2.0), dist.Beta(2.0, 5.0), dist.Normal(1.0, 2.0))
    )
    simplex = dist.Dirichlet(np.full(n, 2.0), validate_args=False)
    ordered = dist.ImproperUniform(constraints.ordered_vector, (), (n,), validate_args=False)
    wishart = dist.Wishart(side + 3.0, scale_matrix=jnp.eye(side))
    zero_sum, weights = transforms.ZeroSumTransform(), np.linspace(0, 1, n, dtype=np.float32)
    matrix = np.triu(np.random.default_rng(0).normal(size=(side, side))) / side + np.eye(side)
    back, series = jnp.asarray(np.linalg.inv(matrix)), dist.Normal().expand([n // 5, 5]).to_event(2)
    return {
        "log": ("log", gamma, REAL, lambda u: (jnp.exp(u), u)),
        "logit": ("logit", beta, REAL, lambda u: (sigmoid(u), log_sigmoid(u) + log_sigmoid(-u))),
        "precision_to_scale": (
            "precision_to_scale", gamma, constraints.positive, lambda s: (s**-2, np.log(2) - 3 * jnp.log(s)),
        ),
        "non_centered": ("non_centered", normal, REAL, lambda u: (1 + 2 * u, n * np.log(2))),
        "alr": ("alr", simplex, REAL, lambda u: from_logits(jnp.append(u, 0.0))),
        "ilr": ("ilr", simplex, REAL, lambda u: from_logits(zero_sum(u))),
        "stick_breaking": ("stick_breaking", simplex, REAL, by_numpyro(transforms.StickBreakingTransform())),
        "ordered": ("ordered", ordered, REAL, by_numpyro(transforms.OrderedTransform())),
        "sum_to_zero": ("sum_to_zero", dist.ZeroSumNormal(2.0, (n,)), REAL, by_numpyro(zero_sum)),
        "probit": ("probit", beta, REAL, lambda u: (ndtr(u), norm.logpdf(u))),
        "normal_score": ("normal_score", dist.Exponential(2.0).expand([n]).to_event(1), REAL, exponential_score),
        "circular": ("circular", dist.VonMises(1.0, 2.0).expand([n]).to_event(1), REAL, unwrapped),
        "log_cholesky": ("log_cholesky", wishart, REAL, by_numpyro(transforms.biject_to(wishart.support))),
        "precision_to_covariance": ("precision_to_covariance", wishart, wishart.support, inverse),
        "BoxCox": (
            reparam.BoxCox(0.3), gamma, constraints.greater_than(-1 / 0.3),
            lambda y: (x := (1 + 0.3 * y) ** (1 / 0.3), 0.7 * jnp.log(x)),
        ),
        "Linear": (
            reparam.Linear(matrix), dist.Normal().expand([side]).to_event(1), REAL, lambda y: (back @ y, 0.0),
        ),
        "NonCentered(centered)": (
            reparam.NonCentered(weights), normal, REAL,
            lambda u: (1 + 2 ** (1 - weights) * (u - weights), (1 - weights) * np.log(2)),
        ),
        "OffsetMultiplier": (
            reparam.OffsetMultiplier(lambda _: (0.5, 3.0)), normal, REAL, lambda u: (0.5 + 3 * u, n * np.log(3)),
        ),
        "PartialAutocorrelation": (
            reparam.PartialAutocorrelation(truncate=True), series, constraints.interval(-1.0, 1.0), levinson,
        ),
        "Bijection(forward)": (reparam.Bijection(cubic), normal, REAL, newton),
    }  # fmt: skip


def gradient(model):
    return jax.jit(jax.value_and_grad(partial(potential_energy, model, (), {})))


def gradient_ratio(transform, prior, support, by_hand):
    rng = np.random.default_rng(0)
    y = rng.normal(size=prior.shape())

    def observe(x):
        numpyro.sample("y", dist.Normal(x).to_event(), obs=y)

    applied = reparam.apply(
        lambda: observe(numpyro.sample("x", prior)), {"x": reparam.Stack(transform, name="u")}
    )
    started = handlers.substitute(handlers.seed(applied, 0), substitute_fn=init_to_feasible)
    shape = handlers.trace(started).get_trace()["u"]["fn"].shape()

    def written():
        x, log_det = by_hand(numpyro.sample("u", dist.ImproperUniform(support, (), shape)))
        numpyro.factor("prior", prior.log_prob(x) + jnp.sum(log_det))
        observe(x)

    free_shape = transforms.biject_to(support).inverse_shape(shape)
    size = 0.05 if isinstance(prior, dist.Wishart) else 0.5
    point = {"u": jnp.asarray(size * rng.normal(size=free_shape))}
    calls = [partial(gradient(model), point) for model in (applied, written)]
    ours, theirs = (call()[1]["u"] for call in calls)
    assert jnp.linalg.norm(ours - theirs) < 0.01 * jnp.linalg.norm(theirs)
    ours, theirs = race(*calls, seconds=1)
    return f"{1e6 * ours:8.1f} us, {ours / theirs:.2f}"


def check_cost(title, site):
    """The time that `site(i)`'s checks add to a model's first run, beside its second."""

    def seconds(count, start):
        sites = {f"x{i}": site(i) for i in range(start, start + count)}

        def model():
            for name, (prior, _) in sites.items():
                numpyro.sample(name, prior)

        applied = reparam.apply(model, {name: pair[1] for name, pair in sites.items()})
        first, second = (
            once(lambda: jax.eval_shape(lambda: handlers.seed(applied, 0)())) for _ in range(2)
        )
        return 1000 * (first - second) / count

    print(f"{title:44} first site {seconds(1, 0):4.0f} ms, each later one {seconds(10, 1):4.0f} ms")


def check_costs():
    own = reparam.Bijection(jnp.arcsinh, jnp.sinh)
    check_cost("log", lambda i: (dist.Gamma(3.0 + i, 2.0), "log"))
    check_cost(
        "precision_to_scale", lambda i: (dist.InverseGamma(3.0 + i, 2.0), "precision_to_scale")
    )
    check_cost(
        "exp, 100,000 elements", lambda i: (dist.Normal(np.full(100_000, 1.0 * i), 1.0), "exp")
    )
    check_cost("one Bijection", lambda i: (dist.StudentT(5.0, 1.0 * i, 2.0), own))
    check_cost(
        "a new Bijection each",
        lambda i: (dist.Laplace(), reparam.Bijection(lambda x: x + i, lambda y: y - i)),
    )
    check_cost("a new shape each", lambda i: (dist.Normal(np.zeros(2 + i), 1.0), "exp"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="transforms to time; by default all, and the checks"
    )
    names = parser.parse_args().names
    if not names:
        check_costs()
    sizes = cases(10, 3), cases(100_000, 100)
    for name in names or sizes[0]:
        print(f"{name:24}", *(gradient_ratio(*table[name]) for table in sizes), flush=True)
