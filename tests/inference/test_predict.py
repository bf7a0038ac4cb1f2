import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from arviz_base import from_dict
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

import reparam
from reparam import ReparamError
from tests.helpers import KEY, assert_mean, close, run_svi

GROUP, Y = np.array([0, 0, 1, 2]), np.array([5.0, 6, 7, 8])


def groups(group, y=None):
    mu = sample("mu", dist.Normal(100, 3))
    with plate("school", group.max() + 1):
        a = sample("a", dist.Normal(mu, 2))
    with plate("pupil", len(group)):
        sample("y", dist.Normal(numpyro.deterministic("mean", a[group]), 0.5), obs=y)


def tree_of(posterior, **options):
    """A posterior that is one point, so that what is drawn from it is known exactly."""
    draws = {name: np.broadcast_to(x, (2, 1000, *np.shape(x))) for name, x in posterior.items()}
    return from_dict({"posterior": draws, **options.pop("data", {})}, **options)


A = np.array([-10.0, 0, 10])
TREE = tree_of(
    {"mu": 50.0, "a": A, "mean": A[GROUP]},
    data={"observed_data": {"y": Y}, "constant_data": {"group": GROUP}},
    coords={"school": list("abc"), "pupil": list("wxyz")},
    dims={"a": ["school"], "mean": ["pupil"], "y": ["pupil"], "group": ["pupil"]},
)
APPLIED = reparam.apply(groups, {"a": "non_centered"})


def assert_normal(x, mean, scale):
    assert stats.kstest(np.ravel((np.asarray(x) - mean) / scale), "norm").pvalue > 1e-3


@pytest.mark.parametrize("y", [Y, None], ids=["with data", "without"])
def test_the_fitted_data_are_drawn_again(y, tolerance):
    tree = reparam.predict(KEY, APPLIED, TREE, model_args=(GROUP, y), prior=True)
    assert list(tree["posterior_predictive"]) == list(tree["prior_predictive"]) == ["y"]
    assert list(tree["prior"]) == ["mu", "a", "mean"]
    assert list(tree["posterior_predictive"]["pupil"]) == list("wxyz")
    assert_normal(tree["posterior_predictive"]["y"], A[GROUP], 0.5)
    assert_normal(tree["prior_predictive"]["y"][..., 0], 100, (9 + 4 + 0.25) ** 0.5)
    assert "posterior_predictive" not in TREE


def test_new_rows_in_the_old_groups_get_no_old_labels():
    group = np.array([2, 2, 1, 0])
    tree = reparam.predict(KEY, APPLIED, TREE, model_args=(group,), predictions=True)
    assert_normal(tree["predictions"]["y"], A[group], 0.5)
    close(tree["predictions"]["mean"][0, 0], A[group])
    assert list(tree["predictions"]["pupil"]) == [0, 1, 2, 3]
    assert list(tree["predictions_constant_data"]["group"]) == list(group)


@pytest.mark.parametrize("count", [3, 5])
def test_new_groups_of_a_registered_site(count):
    names = [f"new {i}" for i in range(count)]
    options = {"model_args": (np.arange(count),), "coords": {"school": names}}
    drawn = reparam.predict(KEY, APPLIED, TREE, resample=["a"], **options)["posterior_predictive"]
    assert list(drawn["a"]["school"]) == names
    assert_normal(drawn["a"], 50, 2)
    assert_normal(drawn["y"], drawn["a"].values, 0.5)


def test_what_depends_on_a_resampled_site_is_drawn_too_and_nothing_else():
    def model():
        def step(previous, y):
            level = sample("level", dist.Normal(previous[0], 1))
            slope = sample("slope", dist.Normal(previous[1] + drift, 1))
            sample("y", dist.Normal(level, 0.1), obs=y)
            return (level, slope), None

        drift = sample("drift", dist.Normal(7, 1e-3))
        scan(step, (0.0, 0.0), np.zeros(3), reverse=True)

    tree = tree_of({"drift": 0.0, "level": A, "slope": A})
    drawn = reparam.predict(KEY, model, tree, resample=["drift"])["posterior_predictive"]
    assert set(drawn) == {"drift", "slope", "y"}
    assert_normal(drawn["slope"][..., 0], 21, 3**0.5)
    assert_normal(drawn["y"], A, 0.1)


def test_the_prior_alone():
    tree = reparam.predict(KEY, groups, model_args=(GROUP, Y), num_samples=500)
    assert set(tree.children) == {"prior", "prior_predictive", "observed_data"}
    assert tree["prior_predictive"]["y"].sizes == {"chain": 1, "draw": 500, "pupil": 4}
    assert_normal(tree["prior"]["mu"], 100, 3)
    close(tree["observed_data"]["y"], Y)


def test_a_summed_out_latent_is_drawn_given_the_data_unless_each_row_has_one():
    def model(y):
        shift = sample("shift", dist.Normal())
        sign = 2 * sample("switch", dist.Bernoulli(0.5)) - 1
        with plate("row", len(y)):
            wide = sample("wide", dist.Bernoulli(0.25))
            sample("y", dist.Normal(sign * shift, 1 + wide), obs=y)

    y = np.array([0.3, 0.9])
    tree = tree_of({"shift": 1.0}, data={"observed_data": {"y": y}})
    drawn = reparam.predict(KEY, model, tree, model_args=(y,))["posterior_predictive"]
    down, up = (
        (0.75 * stats.norm.pdf(y, m) + 0.25 * stats.norm.pdf(y, m, 2)).prod() for m in (-1, 1)
    )
    assert_mean(drawn["switch"], up / (up + down))
    assert_mean(drawn["wide"][..., 0], 0.25)
    assert_mean(drawn["y"][..., 0], (up - down) / (up + down))
    with pytest.raises(ReparamError, match=r"Site 'switch'.*the fitted data"):
        reparam.predict(KEY, model, tree, model_args=(y + 1,))


def test_trained_params_and_subsampling():
    def model(y):
        shift = numpyro.param("shift", 0.0) + sample("mu", dist.Normal(0, 0.01))
        with plate("row", len(y), subsample_size=2) as rows:
            sample("y", dist.Normal(shift, 1), obs=jnp.asarray(y)[rows])

    guide = AutoNormal(model)
    result = run_svi(model, guide, Y, steps=1000, particles=1)
    tree = reparam.to_arviz(result, guide, model_args=(Y,))
    y = reparam.predict(KEY, model, tree, model_args=(Y,))["posterior_predictive"]["y"]
    assert y.shape[-1] == 4
    assert result.params["shift"] > 5
    assert_normal(y, result.params["shift"], 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_args": (np.arange(5),)}, r"Site 'a'.*\(3,\).*\(5,\).*resample=\['a'\]"),
        ({"resample": ["mean"]}, r"Site 'mean': it is deterministic.*\['a'\]"),
        ({"resample": ["a_non_centered"]}, "original name"),
        ({"resample": "a"}, "Pass a list"),
        ({"tree": tree_of({"a": A})}, "Site 'mu': the posterior has no draws"),
        ({"tree": {"a": A}}, "no posterior group"),
        ({"coords": {"school": ["one"]}}, "1 labels"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ReparamError, match=message):
        reparam.predict(KEY, APPLIED, **{"tree": TREE, "model_args": (GROUP, Y), **options})


def test_a_prior_that_cannot_be_drawn():
    def model(prior):
        numpyro.factor("penalty", -(sample("x", prior) ** 2))

    flat = dist.ImproperUniform(dist.constraints.real, (), ())
    with pytest.raises(ReparamError, match="Site 'x': its prior is improper"):
        reparam.predict(KEY, model, model_args=(flat,))
    with pytest.warns(UserWarning, match="'x' is drawn without the term 'penalty'"):
        reparam.predict(KEY, model, model_args=(dist.Normal(),))


def test_a_seed_inside_the_model_does_not_fix_the_draws():
    def model():
        mu = sample("mu", dist.Normal(0, 3))
        scan(lambda _, y: (None, sample("y", dist.Normal(mu, 2), obs=y)), None, jnp.zeros(2))

    tree = reparam.predict(KEY, numpyro.handlers.seed(model, 0))
    mu = tree["prior"]["mu"].values
    assert_mean(mu**2, 9)
    assert_mean((tree["prior_predictive"]["y"].values[..., 1] - mu) ** 2, 4)
