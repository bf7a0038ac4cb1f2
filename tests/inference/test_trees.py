import warnings

import arviz_plots
import arviz_stats
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas
import pytest
from numpyro import factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, autoguide
from scipy import stats

import reparam
from reparam import ReparamError, apply, to_arviz
from tests.helpers import EFFECTS, ERRORS, KEY, close, run_nuts, run_svi, schools


def test_groups_and_arviz_functions():
    model = apply(schools, {"tau": "precision_to_scale", "theta": "non_centered"})
    tree = to_arviz(
        run_nuts(model, draws=500, chains=2, method="vectorized"),
        coords={"school": list("ABCDEFGH")},
    )
    posterior = tree["posterior"]
    assert list(posterior) == ["mu", "tau", "theta"]
    assert (
        posterior["theta"].dims
        == tree["coordinates"]["theta_standard"].dims
        == ("chain", "draw", "school")
    )
    assert list(tree["log_likelihood"]) == ["y"]
    close(tree["log_likelihood"]["y"], stats.norm.logpdf(EFFECTS, posterior["theta"], ERRORS))
    close(tree["log_prior"]["tau"], stats.gamma.logpdf(posterior["tau"], 2, scale=1 / 50))
    close(tree["log_jacobian"]["tau_scale"], np.log(2 * posterior["tau"] ** 1.5))
    close(tree["observed_data"]["y"].sel(school="A"), 28)

    guide = autoguide.AutoNormal(model)
    fitted = to_arviz(run_svi(model, guide), guide, coords={"school": list("ABCDEFGH")})
    assert fitted["posterior"]["theta"].shape == (1, 1000, 8)
    for result in (tree, fitted):
        assert "theta[A]" in arviz_stats.summary(result).index
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            assert arviz_stats.loo(result).elpd == pytest.approx(-31, abs=1)
    with warnings.catch_warnings():
        # ArviZ pads runs of different lengths, and xarray remarks on it.
        warnings.filterwarnings("ignore", "In a future version of xarray", FutureWarning)
        collection = arviz_plots.plot_dist(
            {"NUTS": tree, "SVI": fitted}, var_names=["mu"], backend="matplotlib"
        )
    assert len(collection.get_target("mu", {}).lines) >= 2


def test_vague_priors_scopes_and_factors():
    def model():
        variance = numpyro.sample("v", dist.InverseGamma(0.001, 0.001))
        mean = numpyro.sample("m", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.factor("penalty", -(mean**2))
        numpyro.sample("y", dist.Normal(mean, variance**0.5), obs=jnp.asarray(EFFECTS) / 10)

    tree = to_arviz(run_nuts(handlers.scope(apply(model, {"v": "log"}), "s"), draws=50))
    assert list(tree["posterior"]) == ["s.v", "s.m"]
    assert list(tree["log_likelihood"]) == list(tree["observed_data"]) == ["s.y"]
    assert np.isfinite(tree["log_prior"]["s.v"]).all()


def test_a_subsampled_fit_is_scored_on_all_the_data():
    def model():
        x = numpyro.sample("x", dist.Gamma(3, 2))
        with numpyro.plate("i", 8, subsample_size=2) as rows:
            numpyro.sample("y", dist.Normal(0, x), obs=jnp.asarray(EFFECTS)[rows])

    def guide():
        numpyro.sample("x_log", dist.Normal(2.0, 0.1))

    tree = to_arviz({}, guide, model=apply(model, {"x": "log"}), num_samples=20)
    close(
        tree["log_likelihood"]["y"],
        stats.norm.logpdf(EFFECTS, 0, tree["posterior"]["x"].values[..., None]),
    )


def test_results_that_cannot_be_converted():
    for result in (MCMC(NUTS(schools), num_warmup=1, num_samples=1), {}, None):
        with pytest.raises(ReparamError):
            reparam.to_arviz(result)


def few_draws(model, *args, **options):
    mcmc = MCMC(NUTS(model), num_warmup=100, num_samples=20, progress_bar=False)
    mcmc.run(KEY, *args, extra_fields=("num_steps",))
    return to_arviz(mcmc, **options)


@pytest.mark.parametrize("how", ["mcmc", "mcmc that reruns", "nuts", "AutoNormal", "AutoFlow"])
@pytest.mark.slow
def test_a_reverse_scan_is_in_the_order_of_its_data(how):
    y = np.array([0.0, 5, 10, 15])

    def step(after, y):
        x = sample("x", dist.Normal(after, 9.0))
        sample("y", dist.Normal(x, 0.5), obs=y)
        return x, None

    def model():
        last, _ = scan(step, 0.0, y, reverse=True)
        if how == "mcmc that reruns":
            numpyro.deterministic("last", last)

    if how == "nuts":
        tree = reparam.nuts(KEY, model, progress_bar=False)
    elif how.startswith("Auto"):
        guide = reparam.AutoFlow(model) if how == "AutoFlow" else autoguide.AutoNormal(model)
        tree = to_arviz(run_svi(model, guide, particles=2), guide)
    else:
        tree = few_draws(model)
    x = tree["posterior"]["x"].values[0]
    np.testing.assert_allclose(x.mean(0), y, atol=0.7)
    close(tree["log_prior"]["x"][0], stats.norm.logpdf(x, np.pad(x[:, 1:], ((0, 0), (0, 1))), 9))
    close(tree["log_likelihood"]["y"][0], stats.norm.logpdf(y, x, 0.5))
    close(tree["observed_data"]["y"], y)


def many_axes(y, design):
    scale = sample(
        "scale", dist.HalfNormal().expand([3]).to_event(), infer={"event_dims": ["part"]}
    )
    sample("soft_sum", dist.Normal(), obs=scale.sum())
    with plate("g", 3) as i:
        a = sample("a", dist.Normal().expand([3]).to_event())
        numpyro.deterministic("double", 2 * a)
        numpyro.deterministic("total", a.sum())
        sample("y", dist.Normal(a[i].sum(-1) * design["dose"]), obs=jnp.asarray(y)[i])
        sample("shares", dist.Dirichlet(np.ones(3)), infer={"event_dims": ["part"]})

    def step(previous, _):
        with plate("g", 3):
            return sample("walk", dist.Normal(previous)), None

    scan(step, jnp.zeros(3), None, length=3)


def test_axes_and_data_groups():
    y, design = np.arange(3.0), {"dose": np.array([1.0, 2.0, 4.0]), "drug": "aspirin"}
    labels = {"g": list("pqr"), "unused": [1]}
    tree = few_draws(
        many_axes, y, design, coords=labels, dims={"walk": ["time"], "design.dose": ["g"]}
    )
    assert {name: x.dims[2:] for name, x in tree["posterior"].items()} == {
        "scale": ("part",), "a": ("g", "a_dim_0"), "double": ("g", "double_dim_0"), "total": (),
        "shares": ("g", "part"), "walk": ("time", "g"),
    }  # fmt: skip
    assert tree["log_prior"]["shares"].dims[2:] == tree["log_likelihood"]["y"].dims[2:] == ("g",)
    assert list(tree["observed_data"]) == ["y"]
    assert list(tree["constant_data"]) == ["design.dose"]
    design["dose"] += 1
    assert tree["constant_data"]["design.dose"].sel(g="r") == 4
    free = tree["unconstrained_posterior"]
    close(free["scale"], np.log(tree["posterior"]["scale"]))
    assert free["shares"].shape == (1, 20, 3, 2)
    steps, depth = (tree["sample_stats"][name].values for name in ("n_steps", "tree_depth"))
    assert np.all((2 ** (depth - 1) <= steps) & (steps < 2**depth))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coords": {"school": ["ab"]}}, "'school' has size 8.*1 labels"),
        ({"coords": {"schools": range(8)}}, "Did you mean 'school'"),
        ({"dims": {"thetas": ["s"]}}, "Did you mean 'theta'"),
        ({"dims": {"theta": ["s", "t"]}}, "Site 'theta'.*it has 1"),
        ({"dims": {"theta": "school"}}, "Site 'theta'.*a list"),
        ({"dims": {"theta": ["mu"]}}, "Site 'mu'.*a dimension"),
        ({"dims": {"theta": ["draw"]}}, "Site 'theta'.*leave out"),
    ],
)
def test_wrong_coords_and_dims_cost_no_run(options, message, monkeypatch):
    monkeypatch.delattr("reparam.sampler.sampler.Sampler.run")
    with pytest.raises(ReparamError, match=message):
        reparam.nuts(KEY, schools, **options)


def test_factors_that_are_data_and_factors_that_may_be():
    def model():
        rate = sample("rate", dist.Gamma(2, 1))
        sample("t", dist.Exponential(rate), obs=np.array([0.2, 0.5, 0.9]))
        with plate("unfinished", 2):
            factor("censored", -rate * np.array([1.0, 3.0]))
        with plate("unit", 2):
            factor("penalty", -(sample("frailty", dist.Normal()) ** 2))

    tree = few_draws(model)
    assert list(tree["log_likelihood"]) == ["t", "censored"]
    close(tree["log_likelihood"]["censored"][..., 1], -3 * tree["posterior"]["rate"])
    assert "leaves out the factor penalty" in tree.attrs["note"]


def test_loo_gets_all_of_the_data_or_none():
    def model():
        mu = sample("mu", dist.Normal())
        with plate("row", 2):
            z = sample("z", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
            sample("mixed", dist.Normal(mu + z), obs=np.ones(2))
            sample("plain", dist.Normal(mu), obs=np.ones(2))

    tree = few_draws(model)
    assert "log_likelihood" not in tree.children
    assert "mixed has no term" in tree.attrs["note"]


def test_labels_for_an_axis_with_a_default_name():
    def model():
        sample("x", dist.Dirichlet(np.ones(3)))

    with pytest.raises(ReparamError, match="'x_dim_0' has size 3"):
        reparam.nuts(KEY, model, coords={"x_dim_0": ["a", "b"]})
    tree = few_draws(model, coords={"x_dim_0": ["a", "b", "c"]})
    assert tree["posterior"]["x"].sel(x_dim_0="c").shape == (1, 20)


def test_data_in_a_factor_with_no_plate_are_not_lost_in_silence():
    def model(censored):
        rate = sample("rate", dist.Gamma(2, 1))
        sample("t", dist.Exponential(rate), obs=np.array([0.2, 0.5, 0.9]))
        factor("censored", (-rate * censored).sum())

    with pytest.warns(UserWarning, match="leaves out the factor censored"):
        few_draws(model, np.array([1.0, 3.0]))
    assert "censored" in few_draws(model, np.array([1.0, 3.0]), pointwise=True).attrs["note"]


def test_nested_plates_and_data_in_a_series():
    def model():
        with plate("a", 2, dim=-2), plate("b", 2, dim=-1):
            x = sample("x", dist.Normal())
            numpyro.deterministic("by_a", x.sum(-1, keepdims=True))
            numpyro.deterministic("by_b", x.sum(0))
        sample("y", dist.Normal(x.sum()), obs=pandas.Series([1.0, 2.0]))

    tree = reparam.nuts(KEY, model, progress_bar=False)
    dims = [tree["posterior"][name].dims[2:] for name in ("x", "by_a", "by_b")]
    assert dims == [("a", "b"), ("a", "by_a_dim_0"), ("b",)]
    close(tree["observed_data"]["y"], [1, 2])


def test_an_argument_may_be_longer_than_the_site_of_its_name():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal()) * y[:-1]), obs=y[1:])

    tree = reparam.to_arviz(run_nuts(model, np.arange(5.0), draws=10), dims={"y": ["time"]})
    assert dict(tree["observed_data"].sizes) == {"time": 4}
    assert tree["constant_data"]["y"].shape == (5,)
