import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import stats

import reparam
from reparam import ReparamError
from reparam.target import Target
from tests.helpers import KEY, close


def counts(y, rows):
    rate = sample("rate", dist.Gamma(3, 2))
    with plate("row", rows):
        sample("y", dist.Poisson(rate), obs=y)


def test_terms_by_site_and_the_way_back(tolerance):
    target, u = Target.of(counts, (np.array([2, 4]), 2)), jnp.array([0.3])
    rate, terms = np.exp(0.3), target.terms(u)
    prior, likelihood = (
        stats.gamma.logpdf(rate, 3, scale=0.5),
        stats.poisson.logpmf([2, 4], rate).sum(),
    )
    close((terms["rate"], terms["y"]), (prior + 0.3, likelihood), tolerance)
    close(target.log_density(u), prior + 0.3 + likelihood, tolerance)
    close(target.log_joint(target.constrain(u)), prior + likelihood, tolerance)
    close(target.unconstrain({"rate": rate}), u, tolerance)


def test_new_data_are_new_leaves_and_compile_nothing():
    traced = []

    @jax.jit
    def density(target, u):
        traced.append(target)
        return target.log_density(u)

    first, second = (Target.of(counts, (np.array(y), 2)) for y in ([2, 4], [2, 9]))
    assert jax.tree.leaves(second)[0].tolist() == [2, 9]
    change = density(second, jnp.zeros(1)) - density(first, jnp.zeros(1))
    close(change, stats.poisson.logpmf(9, 1) - stats.poisson.logpmf(4, 1))
    assert len(traced) == 1


def directly(y):
    sample("y", dist.Gamma(2, sample("rate", dist.Exponential())), obs=y)


def by_index(y):
    rate = sample("rate", dist.Exponential())
    with plate("row", len(y)) as i:
        sample("y", dist.Gamma(2, rate), obs=jnp.asarray(y)[i])


def in_scan(y):
    def step(rate, y):
        return rate + sample("y", dist.Gamma(2, rate), obs=2 * y), None

    scan(step, sample("rate", dist.Exponential()), y)


@pytest.mark.parametrize("model", [directly, by_index, in_scan])
@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (-1.0, "outside the support")])
def test_bad_data_are_named_by_site_and_row(model, value, cause):
    with pytest.raises(ReparamError, match=rf"Site 'y'.* in row 2 is {cause}"):
        Target.of(model, (np.array([1.0, 2.0, value, 3.0]),))
    assert not Target.of(model, (np.ones(4),)).sites["y"].inputs


@pytest.mark.parametrize(
    ("fn", "y", "row"),
    [
        (lambda x: dist.Binomial(np.array([3, 3]), logits=x), [2, 4], "1"),
        (lambda x: dist.Poisson(jnp.exp(x)), [[1, 2], [0.5, 1]], r"\(1, 0\)"),
        (lambda x: dist.Categorical(logits=x * jnp.arange(3)), [3, 1], "0"),
        (lambda x: dist.Dirichlet(jnp.exp(x) * jnp.ones(2)), [[0.5, 0.5], [0.5, 0.6]], "1"),
        (lambda x: dist.Normal(x).expand([2]).to_event(), [0, np.inf], "1"),
    ],
)
def test_other_supports_even_without_numpyros_validation(fn, y, row):
    with numpyro.validation_enabled(False), pytest.raises(ReparamError, match=f"'y'.*row {row}"):
        Target.of(lambda: sample("y", fn(sample("x", dist.Normal())), obs=np.array(y)))


def test_data_that_the_model_allows_for():
    y = np.array([1.0, np.nan, 2.5])

    def model():
        x = sample("x", dist.Exponential())
        with handlers.mask(mask=~np.isnan(y)):
            sample("masked", dist.Gamma(2, x), obs=y)
        sample("fractional", dist.Poisson(x, validate_args=False), obs=2.5)
        sample("moving", dist.Uniform(0, 5 * x), obs=4.0)
        sample("no_events", dist.Poisson(x * np.array([0.0, 1.0])), obs=np.array([0, 1]))

    assert np.isfinite(jax.jit(Target.of(model).log_density)(jnp.zeros(1)))


def regression(x, noise):
    sample("y", dist.Normal(sample("slope", dist.Normal()) * x, noise), obs=np.ones(3))


def test_a_bad_covariate_or_error_bar_is_named():
    gap = np.array([1.0, np.nan, 1.0])
    with pytest.raises(ReparamError, match="Site 'y': its loc in row 1"):
        reparam.find_map(KEY, regression, model_args=(gap, 1.0))
    with pytest.raises(ReparamError, match="Site 'y': its scale in row 1"):
        Target.of(regression, (1.0, gap))


def test_an_invalid_parameter_has_no_density_in_any_kind_of_site():
    def latent():
        sample("p", dist.Beta(sample("a", dist.Normal()), 2.0))

    def observed():
        a = sample("a", dist.Normal())
        scan(lambda _, y: (None, sample("y", dist.Gamma(a), obs=y)), None, jnp.ones(2))

    joint = reparam.Joint(
        lambda a, p: (a, jnp.log(p / (1 - p))),
        lambda a, v: (a, jax.nn.sigmoid(v)),
        names=("b", "v"),
    )
    for model in (
        latent,
        observed,
        reparam.apply(latent, {"p": "logit"}),
        reparam.apply(latent, {("a", "p"): joint}),
    ):
        target = Target.of(model)
        density = jax.jit(target.log_density)
        assert np.isfinite(density(jnp.full(target.layout.dim, 0.5)))
        assert density(jnp.full(target.layout.dim, -0.5)) == -np.inf


class Study:
    def __init__(self, y):
        self.table = {"y": y}

    def model(self):
        sample("y", dist.Normal(sample("mu", dist.Normal(0, 1000))), obs=self.table["y"])


@pytest.mark.parametrize("dtype", [float, int])
def test_data_edited_in_place_are_seen_wherever_the_model_keeps_them(dtype):
    y = np.zeros(4, dtype)
    study, held = Study(y), jax.jit(lambda x: x + y)
    ways = [(lambda y: Study(y).model(), (y,)), (lambda: Study(y).model(), ()), (study.model, ())]
    archive = type("Archive", (), {"y": y})
    ways += [(handlers.scope(lambda: Study(archive.y).model(), "", divider=""), ())]
    for model, args in ways:
        held(0.0)
        y += 9
        close(reparam.find_map(KEY, model, model_args=args)["mu"], y[0], 1e-3)


@pytest.mark.parametrize(
    "run",
    [reparam.nuts, reparam.tune, reparam.find_map, reparam.audit, reparam.calibrate,
     lambda key, model: reparam.compare(key, model, {}),
     lambda key, model: reparam.flows.coupling_flow(key, 2)],
)  # fmt: skip
def test_a_seed_is_no_key(run):
    with pytest.raises(ReparamError, match=r"jax.random.key\(7\)"):
        run(7, lambda: directly(1.0))


def test_missing_arguments():
    with pytest.raises(ReparamError, match=r"'rows'.*model_args"):
        Target.of(counts, (np.ones(2),))


@pytest.mark.parametrize("shape", [(), (2,)])
def test_obs_mask_leaves_a_proper_density(shape):
    seen, y = np.array([True, False, True]), np.full((3, *shape), 2.0)

    def model():
        rate = numpyro.sample("rate", dist.Exponential())
        with numpyro.plate("row", 3):
            numpyro.sample("y", dist.Gamma(3, rate).expand(shape).to_event(), obs=y, obs_mask=seen)

    target = Target.of(model)

    def exact(u):
        rate, rows = np.exp(u[0]), u[1:].reshape(y.shape)
        given = stats.gamma(3, scale=1 / rate)
        missing = (given.logpdf(np.exp(rows[~seen])) + rows[~seen]).sum()
        return u[0] - rate + given.logpdf(y[seen]).sum() + missing - (rows[seen] ** 2).sum() / 2

    for u in np.random.default_rng(0).normal(size=(3, target.layout.dim)):
        close(target.log_density(u), exact(u))
