"""Most draws here are exact ones, so that the truth is known and no chain has to run."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from arviz_base import from_dict
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import plate, sample
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS

import reparam
from benchmarks.diagnose import efficiency
from benchmarks.troubled import TROUBLED
from reparam.target import Target
from tests.helpers import EFFECTS, ERRORS, KEY, run_nuts, schools

SHAPE = (4, 250)
FLAT = dist.ImproperUniform(constraints.real, (), ())


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def tree_of(diverging=False, **draws):
    stats = {"diverging": np.broadcast_to(diverging, SHAPE)}
    return from_dict({"posterior": draws, "sample_stats": stats})


def pasted(spec):
    return eval(repr(spec), {"reparam": reparam, "jnp": jnp})


def stiffness(model, spec, tree):
    """By autodiff at some draws: the widest conditional spread over the narrowest, in the units
    that suit each element. It is 1 for independent normals."""
    with jax.enable_x64(True):
        plain, target = Target.of(model), Target.of(reparam.apply(model, pasted(spec)))

        @jax.jit
        def hessian(values):
            start = target.call.initial_trace(reparam.init_to_value(values=values))
            return -jax.hessian(target.log_density)(target.layout.unconstrain(start))

        draws = {name: tree["posterior"][name].values[0] for name in plain.names("latent")}
        hessians = np.array([hessian({n: x[i] for n, x in draws.items()}) for i in range(20)])
    units = np.sqrt(np.abs(hessians.mean(0).diagonal()))
    values = np.abs(np.linalg.eigvalsh(hessians / np.outer(units, units)))
    return np.sqrt(values.max() / np.median(values.min(1)))


def test_a_funnel(rng, tolerance):
    def model():
        scale = sample("<b>$s$", dist.LogNormal(-9, 1.5))
        sample("x", dist.Normal(0, scale).expand([5]))

    scale = rng.lognormal(-9, 1.5, SHAPE)
    x = rng.normal(0, scale[..., None], (*SHAPE, 5))
    tree = tree_of(scale < 1e-5, x=x, **{"<b>$s$": scale})
    report = reparam.diagnose(tree, model)
    (finding,) = report.findings
    assert (finding.kind, finding.sites) == ("funnel", ("x", "<b>$s$"))
    assert finding.evidence["scale"] == "<b>$s$"
    assert not finding.evidence["centered"].any()
    assert pasted(report.spec) == {"x": "non_centered"}
    assert "<b>" not in report._repr_html_()
    assert "non_centered" in repr(report)
    old, new = (axis.collections[0].get_offsets()[:, 1] for axis in report.plot().axes)
    assert old.std() < 0.01
    assert new.std() == pytest.approx(1, abs=0.15)


def hierarchy(rng, y, error, spread):
    """Exact draws for `y ~ N(theta, error)`, `theta ~ N(0, tau)`, `log tau ~ N(log spread, 1)`."""
    grid = spread * np.exp(np.linspace(-5, 5, 4001))
    variance = grid[:, None] ** 2 + error**2
    log_p = -(np.log(grid / spread) ** 2 + (y**2 / variance + np.log(variance)).sum(1)) / 2
    tau = rng.choice(grid, SHAPE, p=np.exp(log_p - np.logaddexp.reduce(log_p)))
    share = 1 / (1 + (error / tau[..., None]) ** 2)
    return tau, rng.normal(share * y, np.sqrt(share) * error)


def test_which_elements_to_center(rng):
    error = np.array([10.0, 10, 10, *[1e5] * 9])
    y = np.array([900.0, -1500, 400, *rng.normal(0, 1e5, 9)])

    def model():
        tau = sample("tau", dist.LogNormal(np.log(1e3), 1))
        with plate("group", 12):
            sample("y", dist.Normal(sample("theta", dist.Normal(0, tau)), error), obs=y)

    tau, theta = hierarchy(rng, y, error, 1e3)
    report = reparam.diagnose(tree := tree_of(tau < 500, tau=tau, theta=theta), model)
    np.testing.assert_allclose(report.findings[0].evidence["centered"], error < 100, atol=0.01)
    assert "centered at theta[0], theta[1] and theta[2]" in report.findings[0].fix
    np.testing.assert_allclose(report.spec["theta"].precision, error**-2, 0.06, 1e-9)
    assert stiffness(model, report.spec, tree) < 2.5


def test_a_needless_non_centering_and_the_same_model_centered(rng):
    y = rng.normal(0, 0.02, 10)

    def model(centered=False):
        tau = sample("tau", dist.LogNormal(np.log(0.02), 1))
        z = sample("z", dist.Normal(0, tau if centered else 1).expand([10]))
        sample("y", dist.Normal(z if centered else tau * z, 0.004), obs=y)

    tau, theta = hierarchy(rng, y, np.full(10, 0.004), 0.02)
    report = reparam.diagnose(tree := tree_of(True, tau=tau, z=theta / tau[..., None]), model)
    finding = report.findings[0]
    assert (finding.kind, finding.sites, finding.evidence["power"]) == ("funnel", ("z", "tau"), -1)
    assert finding.fix.startswith("Center z")
    assert stiffness(model, report.spec, tree) < 2.5 < stiffness(model, {}, tree) / 2
    sound = reparam.diagnose(tree_of(tau=tau, z=theta), model, model_args=(True,))
    assert (sound.findings, sound.spec) == ([], {})
    with pytest.raises(reparam.ReparamError, match="no finding"):
        sound.plot()


@settings(max_examples=3)
@given(st.integers(0, 999))
def test_any_gaussian_ridge_is_removed(seed):
    rng = np.random.default_rng(seed)
    turn = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    root = 10 ** rng.uniform(0, 5, (4, 1)) * turn * [1, 0.3, 0.02, 0.003]

    def model():
        a, b = sample("a", FLAT), sample("b", FLAT.expand([3]))
        sample("y", dist.Normal(np.linalg.inv(root) @ jnp.append(a, b), 1), obs=np.zeros(4))

    x = rng.normal(size=(*SHAPE, 4)) @ root.T
    with jax.enable_x64(True):
        report = reparam.diagnose(tree := tree_of(a=x[..., 0], b=x[..., 1:]), model)
    assert {finding.kind for finding in report.findings} == {"ridge"}
    assert stiffness(model, report.spec, tree) < 3


@pytest.mark.parametrize("form", ["two sites", "one vector", "positive"])
def test_a_curved_ridge_is_straightened(form, rng):
    b = rng.normal(1, 1, SHAPE)
    a = rng.normal(3 * b**2, 0.05)
    draws = {"x": np.stack([a, b], -1)} if form == "one vector" else {"a": a, "b": b}
    draws |= {"b": np.exp(b)} if form == "positive" else {}

    def model():
        if form == "one vector":
            a, b = sample("x", dist.Normal(1, np.array([1e3, 1])).to_event())
        elif form == "positive":
            a, b = sample("a", FLAT), jnp.log(sample("b", dist.LogNormal(1)))
        else:
            a, b = sample("a", FLAT), sample("b", dist.Normal(1))
        sample("y", dist.Normal(a - 3 * b**2, 0.05), obs=0.0)

    report = reparam.diagnose(tree := tree_of(**draws), model)
    assert report.findings[0].evidence["curvature"] == pytest.approx(6, 0.01)
    assert stiffness(model, report.spec, tree) < 1.5


@pytest.mark.parametrize(("degrees", "kinds"), [(1, ["heavy_tails"]), (6, [])])
def test_heavy_tails(degrees, kinds, rng):
    tree = tree_of(x=3e4 * rng.standard_t(degrees, (*SHAPE, 3)))
    report = reparam.diagnose(tree, lambda: sample("x", dist.StudentT(degrees, 0, 3e4).expand([3])))
    assert [finding.kind for finding in report.findings] == kinds
    for finding in report.findings:
        assert finding.evidence["degrees_of_freedom"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("height", [-np.inf, -1e9])
def test_a_wall(height, rng):
    def model():
        a, b, _ = (sample(name, dist.Normal()) for name in "abc")
        numpyro.factor("wall", jnp.where(a < b, 0.0, height))

    (a, b), c = np.sort(rng.normal(size=(2, *SHAPE)), 0), rng.normal(size=SHAPE)
    finding = reparam.diagnose(tree_of(b - a < 0.3, a=a, b=b, c=c), model).findings[0]
    assert (finding.kind, set(finding.sites)) == ("boundary", {"a", "b"})


def test_modes_and_a_chain_that_is_only_stuck(rng):
    def model(gap):
        sample("x", dist.MixtureSameFamily(dist.Categorical(np.ones(2) / 2), dist.Normal(gap, 1)))

    x = rng.normal(np.array([[-8], [8], [8], [8]]), 1, SHAPE)
    (finding,) = reparam.diagnose(tree_of(x=x), model, model_args=(np.array([-8, 8]),)).findings
    assert finding.kind == "modes"
    assert finding.evidence["depth"] == pytest.approx(32 - np.log(2), abs=0.5)
    stuck = rng.normal(np.array([[-3], [0], [0], [0]]), np.array([[0.01], [1], [1], [1]]), SHAPE)
    report = reparam.diagnose(tree_of(x=stuck), model, model_args=(np.zeros(2),))
    assert not report.findings
    assert "unhealthy" in report.verdict


@pytest.mark.parametrize(("prior", "kind"), [(FLAT, "improper"), (dist.Normal(0, 1e6), "ridge")])
def test_improper_or_only_vague(prior, kind, rng):
    def model():
        sample("y", dist.Normal(sample("a", prior) + sample("b", prior), 1), obs=3.0)

    a = rng.normal(0, 10, SHAPE).cumsum(1)
    finding = reparam.diagnose(tree_of(a=a, b=rng.normal(3 - a)), model).findings[0]
    assert (finding.kind, set(finding.sites)) == (kind, {"a", "b"})


def test_a_dropped_jacobian_in_a_run_that_looks_healthy(rng):
    def model():
        sample("tau", dist.Gamma(3, 2), obs=jnp.exp(sample("u", FLAT)))

    report = reparam.diagnose(tree_of(u=np.log(rng.gamma(2, 1 / 2, SHAPE))), model)
    assert [(f.kind, f.evidence["fault"]) for f in report.findings] == [("jacobian", "missing")]


def test_chains_that_never_moved_are_not_called_sound():
    tree = tree_of(x=np.broadcast_to(np.arange(4.0)[:, None], SHAPE))
    report = reparam.diagnose(tree, lambda: sample("x", dist.Normal()))
    assert "distinct draws" in report.unchecked[0]
    assert "unhealthy" in report.verdict


def test_refusals(rng):
    tree = tree_of(x=rng.normal(size=SHAPE))
    for arguments, message in (
        ((tree,), r"diagnose\(tree, model\)"),
        ((tree, lambda: sample("x", dist.Normal().expand([2]))), "'x'.*no draws"),
        ((MCMC(NUTS(schools), num_warmup=1, num_samples=1),), "run method"),
    ):
        with pytest.raises(reparam.ReparamError, match=message):
            reparam.diagnose(*arguments)


@pytest.mark.slow
def test_draws_that_numpyro_reports_with_a_frozen_bound():
    def model():
        a = sample("a", dist.Uniform())
        sample("b", dist.ImproperUniform(constraints.interval(0.0, 1 - a), (), ()))

    mcmc = run_nuts(model, draws=200)
    assert (sum(mcmc.get_samples().values()) > 1).any()
    with pytest.raises(reparam.ReparamError, match=r"'b'.*first value"):
        reparam.to_arviz(mcmc)
    draws = reparam.to_arviz(run_nuts(reparam.apply(model, reparam.diagnose(mcmc).spec), draws=200))
    assert (draws["posterior"]["a"] + draws["posterior"]["b"] <= 1).all()


def test_an_intercept_that_comes_after_its_effects(rng):
    def model():
        a = sample("a", dist.Normal(0, 300).expand([20]))
        sample("y", dist.Normal(sample("c", dist.Normal(0, 1e4)) + a, 10), obs=np.zeros(20))

    c = rng.normal(0, (20 / (300**2 + 10**2) + 1e-8) ** -0.5, SHAPE)
    variance = 1 / (300**-2 + 10**-2)
    a = rng.normal(-c[..., None] * variance / 10**2, variance**0.5, (*SHAPE, 20))
    (finding,) = reparam.diagnose(tree_of(c > np.inf, a=a, c=c), model).findings
    assert finding.kind == "ridge"
    assert "make it the prior mean of a" in finding.fix


@pytest.mark.slow
def test_from_a_failed_run_to_a_good_one():
    def run(model):
        options = {"num_chains": 4, "chain_method": "vectorized", "progress_bar": False}
        mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1000, **options)
        mcmc.run(KEY, extra_fields=("num_steps",))
        return mcmc

    def model():
        tau = sample("tau", dist.HalfCauchy(5e3))
        theta = sample("theta", dist.Normal(sample("mu", dist.Normal(0, 5e3)), tau).expand([8]))
        sample("y", dist.Normal(theta, 1e3 * ERRORS), obs=1e3 * EFFECTS)

    report = reparam.diagnose(before := run(model))
    after = run(reparam.apply(model, report.spec))
    assert report.findings[0].kind == "funnel"
    assert efficiency(after, ["tau"]) > 5 * efficiency(before, ["tau"])
    assert not reparam.diagnose(after).findings


@pytest.mark.slow
def test_the_verdict_of_nuts_names_the_cause():
    with pytest.warns(UserWarning, match="ends at a wall in .*xi"):
        reparam.nuts(KEY, TROUBLED["extremes"](None).model, num_samples=200, progress_bar=False)


@pytest.mark.slow
def test_a_tuned_models_report_has_the_nearest_spec(tmp_path):
    error = np.array([0.01, 0.01, 0.01, 30, 30, 30])
    y = np.array([1.0, -2, 0.5, 9, -20, 4])

    def model():
        tau = sample("tau", dist.HalfNormal(2))
        sample("y", dist.Normal(sample("theta", dist.Normal(0, tau).expand([6])), error), obs=y)

    reparam.tune(KEY, model, progress_bar=False).save(tmp_path / "tuned")
    report = reparam.load(tmp_path / "tuned", model).report
    assert "reparam.Shrinkage(" in repr(report)
    np.testing.assert_allclose(pasted(report.spec)["theta"].precision, error**-2, 0.06)
