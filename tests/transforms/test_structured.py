"""Maps of simplexes, matrices and series, against Jacobians in each set's own free entries."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints as C
from numpyro.distributions import transforms
from numpyro.infer import Predictive
from scipy import linalg, stats

import reparam
from reparam import Bijection, Joint, ReparamError, apply, pushforward
from tests.helpers import KEY, assert_mean, close, logp, one_site, trace

PARTS = np.array([0.1, 0.2, 0.3, 0.4])
COV = np.array([[2.0, 0.5, -0.3], [0.5, 1.0, 0.2], [-0.3, 0.2, 3.0]])
SD = np.sqrt(np.diag(COV))
PHI = np.array([0.5, -0.3, 0.2, 0.1])
LONG = 0.3 * np.cos(np.arange(24)) / np.arange(1, 25)
LOWER = np.tril_indices(3)
PACF = reparam.PartialAutocorrelation()


def symmetric(entries):
    lower = jnp.zeros((3, 3)).at[LOWER].set(entries)
    return lower + jnp.tril(lower, -1).T


def simplex(entries):
    return jnp.append(entries, 1 - entries.sum())


def partial_autocorrelations(phi):
    """The last coefficient of the best predictor of each order, from the autocovariances."""
    companion = np.vstack([phi, np.eye(len(phi))[:-1]])
    state = linalg.solve_discrete_lyapunov(companion, np.diag(np.eye(len(phi))[0]))
    gamma = np.append(state[0], phi @ state[0][::-1])
    return [linalg.solve_toeplitz(gamma[:k], gamma[1 : k + 1])[-1] for k in range(1, len(phi) + 1)]


def same(x):
    return x


def lower(matrix):
    return matrix[LOWER]


FACTOR = np.linalg.cholesky(COV)
# The transform, the value's free entries, the value from those, the result's, and the result.
CASES = {
    "alr": ("alr", PARTS[:-1], simplex, same, np.log(PARTS[:-1] / 0.4)),
    "ilr": ("ilr", PARTS[:-1], simplex, same, None),
    "sticks": (
        "stick_breaking",
        PARTS[:-1],
        simplex,
        same,
        transforms.StickBreakingTransform().inv(PARTS),
    ),
    "ordered": ("ordered", PARTS, same, same, [0.1, *np.log([0.1] * 3)]),
    "log_cholesky": (
        "log_cholesky",
        lower(COV),
        symmetric,
        same,
        [*FACTOR[np.tril_indices(3, -1)], *np.log(np.diag(FACTOR))],
    ),
    "inverse": ("precision_to_covariance", lower(COV), symmetric, lower, np.linalg.inv(COV)),
    "own inverse": (
        Bijection(
            jnp.linalg.inv, jnp.linalg.inv, domain=C.positive_definite, codomain=C.positive_definite
        ),
        lower(COV),
        symmetric,
        lower,
        np.linalg.inv(COV),
    ),
    "own factor": (
        Bijection(
            jnp.linalg.cholesky,
            lambda f: f @ f.T,
            domain=C.positive_definite,
            codomain=C.lower_cholesky,
        ),
        lower(COV),
        symmetric,
        lower,
        FACTOR,
    ),
    "linear": (reparam.Linear(COV), SD, same, same, COV @ SD),
    "long pacf": (PACF, LONG, same, same, partial_autocorrelations(LONG)),
    "pacf": (PACF, PHI, same, same, partial_autocorrelations(PHI)),
}


@pytest.mark.parametrize("case", CASES)
def test_value_and_log_det(case, tolerance):
    transform, entries, build, read, expected = CASES[case]
    transform = reparam.Stack(transform)

    @jax.jit
    def measure(entries):
        batch = jnp.stack([build(entries)] * 2)
        y, log_det = transform.forward_and_log_det(batch)
        jacobian = jax.jacfwd(lambda entries: read(transform(build(entries))))(entries)
        return batch, y, log_det, transform.inverse_and_log_det(y), jnp.linalg.slogdet(jacobian)[1]

    x, y, log_det, (back, back_log_det), true = measure(entries)
    if expected is not None:
        close(y[0], expected, max(tolerance, 1e-6))
    close((log_det, -back_log_det), np.full((2, 2), true), tolerance)
    close(back, x, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("case", [*CASES, "sum_to_zero"])
def test_they_pass_their_own_checks(case):
    assert reparam.check_transform(CASES.get(case, [case])[0]) is None


def test_ilr_keeps_aitchison_distances():
    logs = np.log(PARTS / PARTS[::-1])
    ilr = reparam.IsometricLogRatio()
    close(jnp.linalg.norm(ilr(PARTS) - ilr(PARTS[::-1])), np.linalg.norm(logs - logs.mean()))


@pytest.mark.parametrize("name", ["alr", "ilr", "stick_breaking"])
def test_a_sparse_dirichlet_keeps_its_tails(name):
    concentration, transform = np.array([0.01, 0.02, 0.03]), reparam.Stack(name)
    law, y = pushforward(dist.Dirichlet(concentration), name), np.array([-150.0, 120.0])
    with jax.enable_x64(True):
        x, log_det = transform.inverse_and_log_det(jnp.asarray(y))
        x, log_det = np.asarray(x), float(log_det)
    close(law.log_prob(y), stats.dirichlet.logpdf(x, concentration) + log_det)
    assert_mean(transform.inv(law.sample(KEY, (4000,)))[:, 2], 0.5)


def test_ordered_gaps_below_the_resolution_of_the_values():
    gaps = dist.Normal(np.array([1e4, -9.0]), 1.0)
    prior = dist.TransformedDistribution(gaps, transforms.OrderedTransform())
    model = apply(one_site(prior), {"x": "ordered"})
    close(logp(model, x_gaps=np.array([1e4, -8.0])), stats.norm.logpdf([0, 1]).sum())


def test_sum_to_zero_over_two_axes():
    model = apply(one_site(dist.ZeroSumNormal(2.0, (3, 4))), {"x": "sum_to_zero"})
    y = np.arange(6.0).reshape(2, 3)
    close(logp(model, x_contrasts=y), stats.norm.logpdf(y, scale=2).sum())


def test_a_precision_becomes_an_inverse_wishart(x64):
    law = pushforward(dist.Wishart(6.0, scale_matrix=COV), "precision_to_covariance")
    close(law.log_prob(COV / 9), stats.invwishart.logpdf(COV / 9, 6, np.linalg.inv(COV)), 1e-9)


def split(matrix):
    sd = jnp.sqrt(jnp.diagonal(matrix, axis1=-2, axis2=-1))
    return sd, matrix / (sd[..., None] * sd[..., None, :])


@pytest.mark.slow
def test_covariances_in_a_plate_to_scales_and_correlations(x64):
    def model():
        with numpyro.plate("i", 400):
            numpyro.sample("x", dist.Wishart(6.0, scale_matrix=1e-6 * COV))

    joint = Joint(
        split,
        lambda sd, corr: corr * sd[..., None] * sd[..., None, :],
        names=("sd", "corr"),
        supports=(C.positive, C.corr_matrix),
    )
    sd, corr = split(np.broadcast_to(2e-6 * COV, (400, 3, 3)))
    ours = jax.jit(lambda sd: logp(apply(model, {("x",): joint}), sd=sd, corr=corr))(sd)
    # Barnard, McCulloch and Meng (2000): the Jacobian is 2^k (s_1 ... s_k)^k.
    one = stats.wishart.logpdf(2e-6 * COV, 6, 1e-6 * COV) + 3 * np.log(2 * sd[0].prod())
    close(ours, 400 * one, 1e-9)


def total_and_shares():
    numpyro.sample("shares", dist.Dirichlet(np.array([1.0, 2, 3])))
    numpyro.sample("total", dist.Gamma(6.0, 1e-5))


def in_a_plate():
    with numpyro.plate("i", 3):
        total_and_shares()


def in_a_scan():
    scan(lambda c, _: (c, total_and_shares()), 0, None, length=3)


@pytest.mark.parametrize(
    ("model", "shape"), [(total_and_shares, ()), (in_a_plate, (3,)), (in_a_scan, (3,))]
)
def test_total_and_shares_are_independent_gammas(model, shape):
    joint = Joint(
        lambda total, shares: total[..., None] * shares,
        lambda parts: (parts.sum(-1), parts / parts.sum(-1, keepdims=True)),
        names=("parts",),
        supports=(C.positive,),
    )
    parts = np.random.default_rng(0).gamma(2, 1e5, (*shape, 3))
    ours = jax.jit(lambda x: logp(apply(model, {("total", "shares"): joint}), parts=x))(parts)
    close(ours, stats.gamma.logpdf(parts, [1, 2, 3], scale=1e5).sum())


def test_a_mean_and_zero_sum_deviations():
    joint = Joint(
        lambda x: (x.mean(-1), x - x.mean(-1, keepdims=True)),
        lambda mean, deviations: mean[..., None] + deviations,
        names=("mean", "deviations"),
        supports=(C.real, C.zero_sum(1)),
    )
    model = apply(one_site(dist.Normal(0, 1e4).expand([2, 4]).to_event(1)), {("x",): joint})
    mean, deviations = np.array([1e3, -2e4]), 1e4 * np.stack([PARTS - 0.25, 0.25 - PARTS])
    ours = jax.jit(lambda mean: logp(model, mean=mean, deviations=deviations))(mean)
    apart = dist.ZeroSumNormal(1e4, (4,)).log_prob(deviations) + stats.norm.logpdf(mean, 0, 5e3)
    close(ours, apart.sum())


def test_a_correlation_matrix_to_its_factor(x64):
    factor = Bijection(
        jnp.linalg.cholesky, lambda f: f @ f.T, domain=C.corr_matrix, codomain=C.corr_cholesky
    )
    value = np.linalg.cholesky(split(COV)[1])
    ours = jax.jit(pushforward(dist.LKJ(3, 2.0), factor).log_prob)(value)
    close(ours, dist.LKJCholesky(3, 2.0).log_prob(value), 1e-9)


def test_cutpoints_to_a_start_and_gaps():
    joint = Joint(
        lambda c: (c[0], jnp.diff(c)),
        lambda start, gaps: start + jnp.cumsum(jnp.append(0, gaps)),
        names=("start", "gaps"),
        supports=(C.real, C.positive),
    )
    prior = dist.TransformedDistribution(
        dist.Normal(5, 1).expand([3]), transforms.OrderedTransform()
    )
    ours = logp(apply(one_site(prior), {("x",): joint}), start=4.0, gaps=np.array([100.0, 200.0]))
    close(ours, stats.norm.logpdf(-1) + stats.lognorm.logpdf([100, 200], 1, scale=np.exp(5)).sum())


def test_explain_counts_a_simplex_by_its_dimension():
    def temper(p, t):
        return p**t / (p**t).sum()

    def model():
        (
            numpyro.sample("t", dist.Gamma(20, 20)),
            numpyro.sample("p", dist.Dirichlet(np.full(4, 3.0))),
        )

    joint = Joint(
        lambda t, p: (t, temper(p, t)),
        lambda t, q: (t, temper(q, 1 / t)),
        names=("t2", "q"),
        supports=(C.positive, C.simplex),
    )
    total = reparam.explain(model, {("t", "p"): joint}, values={"t": 2.0, "p": PARTS}).total
    close(total, -3 * np.log(2) + np.log(PARTS / temper(PARTS, 2)).sum())


def test_a_prior_on_partial_autocorrelations():
    prior = pushforward(dist.Uniform(-1, 1).expand([4]).to_event(1), PACF.inv)
    phi = np.asarray(prior.sample(KEY, (50,)))
    assert all(np.abs(np.roots([1, *-row])).max() < 1 for row in phi)
    assert prior.log_prob(np.array([1.5, 0, 0, 0])) == -np.inf
    close(logp(apply(one_site(prior), {"x": PACF}), x_pacf=PHI), -4 * np.log(2))


def test_a_prior_on_real_coefficients_is_truncated_with_a_warning():
    model = one_site(dist.Uniform(-1e3, 1e3).expand([2]).to_event(1))
    with pytest.raises(ReparamError, match="real or stationary"):
        trace(apply(model, {"x": PACF}))
    model = one_site(dist.Normal(0, 10).expand([2]).to_event(1))
    with pytest.warns(UserWarning, match="truncates this prior"):
        trace(apply(model, {"x": PACF}))
    quiet = apply(model, {"x": reparam.PartialAutocorrelation(truncate=True)})
    # This prior is all but flat on the triangle, whose centroid is (0, -1/3).
    assert_mean(Predictive(quiet, num_samples=1000)(KEY)["x"][:, 1], -1 / 3)


def test_linear_takes_columns_in_any_units_and_a_latent_matrix():
    design = np.column_stack([np.ones(9), 1e6 * np.arange(9.0), 1e-6 * np.arange(9.0) ** 2])
    r = np.linalg.qr(design)[1]
    close(reparam.Linear(r).inv(r @ [1, 1e-6, 1e6]) * np.array([1, 1e6, 1e-6]), 1, 1e-3)
    law = jax.jit(lambda m: pushforward(dist.Normal().expand([3]), reparam.Linear(m)).log_prob(SD))
    close(law(COV), stats.multivariate_normal.logpdf(SD, cov=COV @ COV))


@pytest.mark.parametrize(
    ("prior", "make", "cause"),
    [
        (dist.Normal().expand([3]), lambda: "ordered", "cannot add a constraint"),
        (dist.Normal().expand([3]), lambda: "sum_to_zero", "ZeroSumNormal"),
        (dist.LKJ(3), lambda: "log_cholesky", "'unconstrain'"),
        (dist.Beta(2, 2).expand([3]), lambda: "alr", "simplex"),
        (dist.LKJ(3), lambda: "precision_to_covariance", "corr matrix"),
        (dist.Normal().expand([4]), lambda: reparam.Linear(COV), "3 elements"),
        (dist.Normal().expand([2]), lambda: reparam.Linear(np.ones((2, 2))), "singular"),
        (dist.Normal().expand([2]), lambda: reparam.Linear(np.ones((3, 2))), "square"),
        (dist.Normal().expand([2]), lambda: Bijection(jnp.cumsum, domain=C.real_vector), "inverse"),
    ],
)
def test_refusals(prior, make, cause):
    with pytest.raises(ReparamError, match=cause):
        trace(apply(one_site(prior), {"x": make()}))
