"""Published reference moments. These run only with `--posteriordb PATH`."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest

import reparam
from benchmarks.posteriors import POSTERIORS, exact_moments, largest_error
from tests.helpers import KEY, run_nuts

SPECS = {
    "eight_schools": {"tau": "softplus", "theta": "non_centered"},
    "garch": {"alpha0": "variance_to_scale", "alpha1": "logit", "beta1": "logit"},
    "kilpisjarvi": {"sigma": "log", "beta": reparam.Affine(0, 100)},
}


def sample(posterior, spec, **options):
    model = reparam.apply(lambda: posterior.model(**posterior.kwargs), spec, **options)
    mcmc = run_nuts(
        model, draws=2000, chains=4, method="vectorized", dense_mass=True, target_accept_prob=0.9
    )
    return mcmc.get_samples(group_by_chain=True)


@pytest.mark.parametrize("name", SPECS)
def test_reference_moments(name, posteriordb, x64):
    posterior = POSTERIORS[name](posteriordb)
    assert (
        largest_error(sample(posterior, SPECS[name]), exact_moments(name, posterior, posteriordb))
        < 4
    )


@pytest.mark.parametrize(("jacobian", "mean"), [(True, 0.28), (False, 0.47)])
def test_seeds(jacobian, mean, posteriordb, x64):
    spec = {"tau": "precision_to_scale", "b": "non_centered"}
    scale = sample(POSTERIORS["seeds"](posteriordb), spec, jacobian={"tau": jacobian})["tau_scale"]
    assert float(scale.mean()) == pytest.approx(mean, abs=4 * 0.004)


@pytest.mark.parametrize("name", ["garch", "gp_poisson"])
def test_automatic_coordinates(name, posteriordb, x64):
    posterior = POSTERIORS[name](posteriordb)
    tree = reparam.nuts(KEY, posterior.model, model_kwargs=posterior.kwargs, progress_bar=False)
    draws = {site: array.values for site, array in tree["posterior"].items()}
    assert largest_error(draws, exact_moments(name, posterior, posteriordb)) < 4


def in_logs(model, site, shape, multiple):
    """`model` as Stan's users write it: a flat log, the prior on its exponential, and a term."""

    def by_hand(**data):
        u = numpyro.sample("u", dist.ImproperUniform(dist.constraints.real, (), shape))
        numpyro.factor("term", multiple * u.sum())
        numpyro.handlers.condition(model, {site: jnp.exp(u)})(**data)

    return by_hand


@pytest.mark.parametrize(
    ("name", "site", "shape"),
    [("eight_schools", "tau", ()), ("radon", "scale", (3,)), ("seeds", "tau", ()),
     ("irt", "scale", (3,)), ("horseshoe", "sigma", ()), ("beta_groups", "count", ())],
)  # fmt: skip
def test_audit_of_hand_written_logs(name, site, shape, posteriordb, tolerance):
    model, kwargs, _ = POSTERIORS[name](posteriordb)
    for multiple, kinds in ((1, []), (0, ["missing"]), (-1, ["wrong_sign"])):
        by_hand = in_logs(model, site, shape, multiple)
        report = reparam.audit(KEY, by_hand, reference=model, model_kwargs=kwargs)
        assert [finding.kind for finding in report.findings] == kinds, report


@pytest.mark.parametrize("name", POSTERIORS)
def test_audit_finds_a_natural_model_sound(name, posteriordb):
    model, kwargs, _ = POSTERIORS[name](posteriordb)
    assert reparam.audit(KEY, model, model_kwargs=kwargs).ok
