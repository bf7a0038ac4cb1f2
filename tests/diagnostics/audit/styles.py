"""Models in the styles that people use. Each in `NEEDS` is sound with k=1, and faulty with k=0."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from jax.nn import log_sigmoid, sigmoid, softplus
from jax.scipy import stats
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints, transforms
from scipy import sparse

from tests.diagnostics.audit.corpus import flat

rng, N = np.random.default_rng(0), 40
Y, (X, Z), M = rng.lognormal(1, 0.5, N), rng.normal(size=(2, N)), rng.normal(size=(N, 3))
SEEN, GROUP, COUNTS = rng.random(N) < 0.7, rng.integers(0, 5, N), rng.poisson(20, N)
GAPS = np.where(SEEN, Y, np.nan)
W = (np.roll(np.eye(N), 1, 1) + np.roll(np.eye(N), -1, 1)) / 2
TABLE = SimpleNamespace(y=Y.copy(), w=W)
NEEDS, SOUND, OPEN = {}, {}, {}


def listed_in(table):
    return lambda model: table.setdefault(model.__name__, model)


needs, sound = listed_in(NEEDS), listed_in(SOUND)


def undecided(words):
    """A sound model that the audit cannot tell from a faulty one, and what it should say."""
    return lambda model: OPEN.setdefault(model.__name__, (model, words))


def scale(name="s"):
    return sample(name, dist.HalfNormal())


def lag_term(rho):
    return jnp.linalg.slogdet(np.eye(N) - rho * W)[1]


@needs
def one_factor(k):
    u = flat("u")
    factor(
        "lp",
        dist.Gamma(3, 2).log_prob(jnp.exp(u))
        + k * u
        + stats.poisson.logpmf(COUNTS, jnp.exp(u)).sum(),
    )


@needs
def in_scan(k):
    def step(shape, _):
        u = flat("u")
        sample("v", dist.Gamma(2 + shape, 1), obs=jnp.exp(u))
        factor("term", k * u)
        return sigmoid(u), None

    scan(step, 0.5, None, length=6)


@needs
def in_a_loops_carry(k):
    def step(carry, u):
        last, total = carry
        return (jnp.exp(u), total + dist.Gamma(4, 4 / last).log_prob(jnp.exp(u)) + k * u), None

    factor("lp", jax.lax.scan(step, (1.0, 0.0), flat("u", shape=(6,)))[0][1])


@needs
def in_vmap(k):
    def one(u, shape):
        return dist.Gamma(shape, 1).log_prob(jnp.exp(u)) + k * u

    factor("lp", jax.vmap(one)(flat("u", shape=(6,)), jnp.arange(1.0, 7)).sum())


@needs
def mixture_prior(k):
    u = flat("u")
    parts = dist.Gamma(jnp.array([2.0, 9.0]), 1).log_prob(jnp.exp(u))
    factor("lp", jax.nn.logsumexp(parts + jnp.log(jnp.array([0.3, 0.7]))) + k * u)


@needs
def term_that_is_a_density(k):
    u = flat("u")
    factor("lp", dist.Beta(2, 3).log_prob(dist.Normal().cdf(u)) + k * dist.Normal().log_prob(u))


@needs
def packed_hierarchy(k):
    q = flat("q", shape=(10,))
    target = dist.Normal(0, 5).log_prob(q[0]) + dist.HalfCauchy(5).log_prob(jnp.exp(q[1]))
    target += k * q[1] + dist.Normal(q[0], jnp.exp(q[1])).log_prob(q[2:]).sum()
    factor("lp", target + dist.Normal(q[2:], 1).log_prob(3 * Z[:8]).sum())


@needs
def correlations(k):
    root = flat("root", constraints.corr_cholesky, (3, 3))
    sample("matrix", dist.LKJ(3, 2.0), obs=root @ root.T)
    factor("term", k * jnp.log(root[1, 1]))


@needs
def log_ratios_of_a_simplex(k):
    p = flat("p", constraints.simplex, (4,))
    sample("ratios", dist.Normal(), obs=jnp.log(p[:-1] / p[-1]))
    factor("term", -k * jnp.log(p).sum())


@needs
def own_distribution(k):
    class Logarithm(dist.Distribution):
        support = constraints.real

        def log_prob(self, value):
            return dist.Gamma(3, 2).log_prob(jnp.exp(value)) + k * value

    sample("y", dist.Normal(sample("u", Logarithm()), 1), obs=Z)


@needs
def own_transform(k):
    class Exp(transforms.ExpTransform):
        def log_abs_det_jacobian(self, x, y, intermediates=None):
            return k * x

    sample(
        "y", dist.Normal(0, sample("s", dist.TransformedDistribution(dist.Normal(), Exp()))), obs=Z
    )


@needs
def lag_in_the_location(k):
    rho = sample("rho", dist.Uniform(-1, 1))
    sample("y", dist.Normal(rho * (W @ Y) + X, scale()), obs=Y)
    factor("term", k * jnp.log1p(-rho * np.linalg.eigvalsh(W)).sum())


@needs
def lag_of_integers(k):
    rho = sample("rho", dist.Uniform(-1, 1))
    sample("e", dist.Normal(0, 4), obs=COUNTS - rho * np.dot(W, COUNTS))
    factor("term", k * lag_term(rho))


@needs
def lag_of_an_attribute(k):
    rho = sample("rho", dist.Uniform(-1, 1))
    sample("e", dist.Normal(), obs=TABLE.y - rho * (TABLE.w @ TABLE.y))
    factor("term", k * lag_term(rho))


@needs
def lag_of_errors(k):
    rho, b = sample("rho", dist.Uniform(-1, 1)), sample("b", dist.Normal())
    sample("e", dist.Normal(), obs=(jnp.eye(N) - rho * W) @ (Y - b * X))
    factor("term", k * lag_term(rho))


@needs
def lag_round_a_ring(k):
    rho = sample("rho", dist.Uniform(-1, 1))
    sample("e", dist.Normal(), obs=Z[:5] - rho * jnp.roll(Z[:5], 1))
    factor("term", k * jnp.log1p(-(rho**5)))


@needs
def stationary_start(k):
    rho = sample("rho", dist.Uniform(-1, 1))
    errors = jnp.append(Z[:1] * jnp.sqrt(1 - rho**2), Z[1:] - rho * Z[:-1])
    sample("e", dist.Normal(), obs=errors)
    factor("term", k * jnp.log1p(-(rho**2)) / 2)


@needs
def increments(k):
    u = flat("u", shape=(4,))
    sample("times", dist.Gamma(2, 1), obs=jnp.cumsum(softplus(u)))
    factor("term", k * log_sigmoid(u).sum())


@needs
def simultaneous_equations(k):
    a, b = sample("a", dist.Uniform(-0.9, 0.9)), sample("b", dist.Uniform(-0.9, 0.9))
    sample("price", dist.Normal(a * Z, 1), obs=Y)
    sample("amount", dist.Normal(b * Y + X, 1), obs=Z)
    factor("term", k * N * jnp.log(1 - a * b))


@needs
def whitened_rows(k):
    root = sample("root", dist.LKJCholesky(3, 2.0)) * scale()
    sample("z", dist.Normal(), obs=jax.scipy.linalg.solve_triangular(root, M.T, lower=True))
    factor("term", -k * N * jnp.log(jnp.diag(root)).sum())


@needs
def scaled_autoregression(k):
    rho, s = sample("rho", dist.Uniform()), scale()
    sample("e", dist.Normal(), obs=(Y[1:] - rho * Y[:-1]) / s)
    factor("term", -k * (N - 1) * jnp.log(s))


@needs
def standardized_garch(k):
    a, w = sample("a", dist.Uniform()), scale()
    variance = jax.lax.scan(lambda v, z: (w + 0.3 * v + a * z**2, v), 1.0, Z)[1]
    sample("e", dist.Normal(), obs=Z / jnp.sqrt(variance))
    factor("term", -k * jnp.log(variance).sum() / 2)


@needs
def masked_gaps(k):
    s, known = scale(), ~np.isnan(GAPS)
    with handlers.mask(mask=known), plate("row", N):
        sample("z", dist.Normal(), obs=np.nan_to_num(GAPS) / s)
        factor("term", -k * jnp.log(s))


@needs
def subsampled(k):
    s = scale()
    with plate("row", N, subsample_size=10) as rows:
        sample("z", dist.Normal(), obs=jnp.asarray(Y)[rows] / s)
        factor("term", -k * jnp.log(s))


@needs
def scale_by_group(k):
    s = sample("s", dist.HalfNormal().expand([5]))
    sample("z", dist.Normal(), obs=Y / s[GROUP])
    factor("term", -k * jnp.log(s[GROUP]).sum())


@needs
def standardized_curve(k):
    s = scale()
    sample("z", dist.Normal(), obs=(Z - jnp.exp(-scale("rate") * Y)) / s)
    factor("term", -k * N * jnp.log(s))


@needs
def one_datum(k):
    s = scale()
    sample("z", dist.Normal(), obs=(2.3 - sample("m", dist.Normal())) / s)
    factor("term", -k * jnp.log(s))


@needs
def threshold(k):
    c = sample("c", dist.Uniform(0, 3e4 * Y.min()))
    sample("y", dist.Normal(11, 1), obs=jnp.log(3e4 * Y - c))
    factor("term", -k * jnp.log(3e4 * Y - c).sum())


@needs
def flat_hyperparameters(k):
    mu, tau, theta = flat("mu"), flat("tau", constraints.positive), flat("theta", shape=(8,))
    sample("z", dist.Normal(), obs=(theta - mu) / tau)
    factor("term", -k * 8 * jnp.log(tau))
    sample("y", dist.Normal(theta, 1), obs=3 * Z[:8])


@needs
def gap_between_cutpoints(k):
    a, u = flat("a"), flat("u")
    cuts = jnp.stack([a, a + jnp.exp(u)])
    sample("gap", dist.HalfNormal(2.0), obs=cuts[1] - cuts[0])
    sample("y", dist.OrderedLogistic(0.0, cuts), obs=GROUP % 3)
    factor("term", k * u)


@needs
def flat_prior_on_a_derived_value(k):
    u = flat("u")
    sample(
        "s", dist.ImproperUniform(constraints.positive, (), (), validate_args=False), obs=jnp.exp(u)
    )
    factor("term", k * u)
    sample("y", dist.Normal(0, jnp.exp(u)), obs=Z)


@needs
def lower_bounds(k):
    u = flat("u", shape=(N,))
    sample("x", dist.Normal(0, 9), obs=Y + jnp.exp(u))
    factor("term", k * u.sum())


@needs
def vague_in_place_of_flat(k):
    u = sample("u", dist.Normal(0, 100))
    sample("rate", dist.Gamma(3, 2), obs=jnp.exp(u))
    factor("term", k * u)


@needs
def uniform_in_place_of_flat(k):
    p = sample("p", dist.Uniform())
    sample("log_odds", dist.Normal(0, 1.5), obs=jnp.log(p / (1 - p)))
    factor("term", -k * jnp.log(p * (1 - p)))


@needs
def beside_a_constraint_and_censoring(k):
    u = flat("u", shape=(5,))
    sample("s", dist.Gamma(3, 2), obs=jnp.exp(u))
    sample("centre", dist.Normal(0, 0.01), obs=u.sum())
    law = dist.LogNormal(0, jnp.exp(u)[GROUP])
    factor("lp", k * u.sum() + jnp.where(SEEN, law.log_prob(Y), jnp.log1p(-law.cdf(Y))).sum())


@needs
def enumerated(k):
    with plate("part", 2):
        u = flat("u")
        sample("s", dist.HalfNormal(), obs=jnp.exp(u))
        factor("term", k * u)
    with plate("row", N):
        part = sample("which", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        sample("y", dist.Normal(0, jnp.exp(u)[part]), obs=Z)


@needs
def imputed_logarithms(k):
    missing = flat("missing", constraints.positive, (int((~SEEN).sum()),))
    sample("y", dist.Normal(1, 1), obs=jnp.log(jnp.asarray(GAPS).at[~SEEN].set(missing)))
    factor("term", -k * jnp.log(missing).sum())


@needs
def tiny_scale(k):
    s = flat("s", constraints.positive)
    sample("precision", dist.Gamma(3, 1e-16), obs=s**-2)
    factor("term", -3 * k * jnp.log(s))
    sample("y", dist.Normal(0, s), obs=1e-8 * Z)


@needs
def radiocarbon(k):
    age = flat("age", constraints.positive)
    sample("fraction", dist.Beta(2, 2), obs=jnp.exp(-age / 8267))
    factor("term", k * -age / 8267)


@needs
def calendar_year(k):
    share = sigmoid((flat("year") - 1990) / 3)
    sample("share", dist.Beta(2, 2), obs=share)
    factor("term", k * jnp.log(share * (1 - share)))


@needs
def softplus_far_from_its_bend(k):
    u = flat("u")
    sample("x", dist.Gamma(50, 0.001), obs=softplus(u))
    factor("term", k * log_sigmoid(u))


@needs
def beside_an_ode(k):
    u, times = flat("u"), np.arange(5.0)
    sample("rate", dist.Gamma(2, 2), obs=jnp.exp(u))
    factor("term", k * u)
    path = odeint(lambda y, _, rate: -rate * y, 1.0, times, jnp.exp(u))
    sample("y", dist.Normal(path, 0.1), obs=np.exp(-times))


@needs
def numpyros_own_term_again(k):
    s = scale()
    factor("term", (1 - k) * jnp.log(s))
    sample("y", dist.Normal(0, s), obs=Z)


@needs
def term_repeated_by_a_plate(k):
    u = flat("u")
    sample("rate", dist.Gamma(3, 2), obs=jnp.exp(u))
    with plate("row", 1 if k else 7):
        factor("term", u)


@needs
def term_that_ignores_the_mask(k):
    s = scale()
    sample("z", dist.Normal().mask(SEEN), obs=Y / s)
    factor("term", -(SEEN.sum() if k else N) * jnp.log(s))


@needs
def term_of_another_map(k):
    u = flat("u")
    sample("rate", dist.Gamma(3, 2), obs=softplus(u))
    factor("term", log_sigmoid(u) if k else u)


@sound
def plain():
    sample("y", dist.Normal(Y.mean() + Y.std() * sample("m", dist.Normal()), scale()), obs=Y)


@sound
def box_cox_over_its_geometric_mean():
    power, mean = sample("power", dist.Normal(0.5, 0.3)), np.exp(np.log(Y).mean())
    sample("z", dist.Normal(0, 3), obs=(Y**power - 1) / (power * mean ** (power - 1)))


@sound
def jeffreys_prior_folded_into_the_term():
    s = flat("s", constraints.positive)
    factor("lp", -(N + 1) * jnp.log(s))
    sample("z", dist.Normal(), obs=Z / s)


@sound
def regression_residuals():
    sample("e", dist.Normal(), obs=M[:, 1] - sample("b", dist.Normal()) * M[:, 0])


@sound
def residuals_of_counts():
    sample("e", dist.Normal(0, 2), obs=COUNTS - jnp.exp(sample("t", dist.Normal(3).expand([N]))))


@sound
def one_residual():
    sample("e", dist.Normal(0, 0.1), obs=2.3 - jnp.exp(sample("theta", dist.Normal())))


@sound
def unsorted_autoregression():
    order, rho = np.argsort(X), sample("rho", dist.Uniform(-1, 0))
    sample("y", dist.Normal(rho * Y[order[:-1]], 1), obs=Y[order[1:]])
    sample("e", dist.Normal(), obs=Z[order[1:]] - rho * Z[order[:-1]])


@sound
def change_from_a_baseline():
    sample("change", dist.Normal(sample("b", dist.Normal()) * X, 1), obs=Y - X)


@sound
def imputation():
    with plate("row", N):
        sample("y", dist.Normal(0, scale()), obs=np.nan_to_num(GAPS), obs_mask=SEEN)


@sound
def neighbours_and_a_soft_constraint():
    field = flat("field", shape=(N,))
    factor("icar", dist.Normal(0, scale()).log_prob(field[GROUP] - field[::-1]).sum())
    sample("centre", dist.Normal(0, 0.01), obs=field.mean())


@sound
def truncation_and_a_wall():
    m = sample("m", dist.Normal())
    sample("y", dist.Normal(m, 1), obs=Y)
    factor("lp", jnp.where(m > -1, 0, -jnp.inf) - N * jnp.log(1 - dist.Normal(m, 1).cdf(0.0)))


@sound
def tempered_prior():
    u = flat("u")
    factor("lp", u + 0.5 * dist.Gamma(3, 2).log_prob(jnp.exp(u)))


@sound
def density_that_is_only_recorded():
    s = scale()
    deterministic("score", dist.Normal().log_prob(Z / s))
    sample("y", dist.Normal(0, s), obs=Z)


@undecided("response=")
def residual_of_a_flat_latent():
    sample("e", dist.Normal(0, 0.1), obs=Y - jnp.exp(flat("t", shape=(N,))))


@undecided("response=")
def data_as_the_location():
    sample("e", dist.Normal(Z, 0.1), obs=jnp.exp(-scale() * Y))


@undecided("response=")
def error_from_the_counts_themselves():
    rate = sample("rate", dist.Gamma(20, 1))
    sample("e", dist.Normal(), obs=(COUNTS - rate) / np.sqrt(COUNTS))


@undecided("soft constraint")
def margin_matched_to_a_census():
    sample("margin", dist.Normal(0.4, 0.01), obs=sigmoid(flat("a") + X).mean())


@undecided("cycle")
def lag_with_no_location():
    rho = sample("rho", dist.Uniform(-1, 1))
    sample("y", dist.LogNormal(rho * (W @ np.log(Y)), 1), obs=Y)
    factor("term", lag_term(rho))


@undecided("measurement")
def measurement():
    sample("m", dist.LogNormal(1, 0.01), obs=jnp.exp(sample("t", dist.Normal(1, 1))) + 1)


@undecided("many-to-one")
def constraint_on_a_product():
    a, b = flat("a", constraints.positive), flat("b", constraints.positive)
    sample("product", dist.Normal(1, 0.01), obs=a * b)


@undecided("many-to-one")
def fold():
    sample("square", dist.Gamma(3, 2), obs=flat("x") ** 2)


@undecided("formula")
def prior_as_a_formula():
    u = flat("u")
    factor("prior", 3 * u - 2 * jnp.exp(u))


@undecided("formula")
def likelihood_as_a_formula():
    p = sigmoid(flat("u"))
    sample("p", dist.Beta(2, 2), obs=p)
    factor("lp", (3 + 1) * jnp.log(p) + (7 + 1) * jnp.log1p(-p))


@undecided("formula")
def repulsion():
    u = flat("u", shape=(2,))
    sample("rates", dist.Gamma(3, 2), obs=jnp.exp(u))
    factor("lp", u.sum() + jnp.log(jnp.abs(u[0] - u[1])))


@undecided("mixture")
def standardized_mixture():
    s = sample("s", dist.HalfNormal().expand([2]))
    factor("lp", jax.nn.logsumexp(dist.Normal().log_prob(Y[:, None] / s) - jnp.log(s), 1).sum())


@undecided("unseen")
def lag_in_scipy():
    rho = sample("rho", dist.Uniform(-1, 1))
    sample("y", dist.Normal(rho * (sparse.csr_array(W) @ Y), 1), obs=Y)
    factor("term", lag_term(rho))


@undecided("no derivative")
def map_outside_jax():
    u = flat("u")
    sample("rate", dist.Gamma(3, 2), obs=jax.pure_callback(np.exp, u, u, vmap_method="sequential"))
    factor("term", u)


@undecided("2,048")
def too_many_to_mix():
    u = flat("u", shape=(3000,))
    sample("cuts", dist.Normal(0, 1e4), obs=jnp.cumsum(jnp.exp(u)))
    factor("term", u.sum())
