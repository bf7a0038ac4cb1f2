from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.nn import sigmoid, softplus
from jax.scipy import stats
from numpyro import deterministic, factor, sample
from numpyro.distributions import constraints
from numpyro.infer import Predictive

import reparam
from reparam import ReparamError, audit
from tests.diagnostics.audit import corpus
from tests.diagnostics.audit.corpus import CASES, flat
from tests.helpers import KEY, assert_mean, assert_same_density, logp, one_site, run_nuts


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "tolerance", ["float32", pytest.param("float64", marks=pytest.mark.slow)], indirect=True
)
def test_corpus(name, tolerance):
    if jax.config.jax_enable_x64:
        # JAX would reuse its float32 copies of the corpus's arrays.
        jax.clear_caches()
    case = CASES[name]
    options = {"reference": case.reference, "to_reference": case.to_reference}
    sound = audit(KEY, case.build(None), **options)
    assert sound.ok, sound
    assert sound.checked
    report = audit(KEY, case.build(case.fault), **options)
    (found,) = report.findings
    assert found.kind == case.fault
    assert case.site in found.sites
    assert found.fix.startswith("numpyro.factor(")
    if "huge" not in name:
        assert_same_density(report.corrected, case.build(None))


@pytest.mark.parametrize(
    ("fault", "mean"),
    [(None, 1.5901), ("missing", 1.0601), ("doubled", 2.1201), ("wrong_sign", 0.53)],
)
def test_what_each_fault_does(fault, mean):
    assert_mean(run_nuts(CASES["scale"].build(fault)).get_samples()["s"] ** -2, mean)


@pytest.mark.parametrize(
    ("forward", "term", "words", "transforms"),
    [
        (jnp.exp, "raw", "exp", "'log'"),
        (softplus, "jax.nn.log_sigmoid(raw)", "softplus", "'softplus'"),
        (sigmoid, "jax.nn.log_sigmoid(raw) + jax.nn.log_sigmoid(-raw)", "sigmoid", "'logit'"),
        (lambda u: 4e5 * jnp.exp(u) ** -2, "raw - 3 * raw",
         "exp, then a power, then a scale",
         "[reparam.Affine(0, 2.5e-06), reparam.Power(-0.5), 'log']"),
    ],
)  # fmt: skip
def test_a_fix_names_the_map_and_the_line(forward, term, words, transforms):
    def model():
        raw = flat("u")
        sample("rate", dist.LogNormal(), obs=forward(raw))

    (found,) = audit(KEY, model).findings
    assert found.fix == f'numpyro.factor("rate_jacobian", {term})  # {words}'
    assert found.location == f"{__file__}:{model.__code__.co_firstlineno + 2}"
    assert found.location in found.message
    assert f"register {transforms} on it" in found.message
    stack = reparam.Stack(*np.atleast_1d(np.array(eval(transforms, {"reparam": reparam}), object)))
    np.testing.assert_allclose(stack(forward(0.3)), 0.3, 1e-5)


def test_the_corrected_model_samples_the_right_posterior():
    corrected = audit(KEY, CASES["scale"].build("missing")).corrected
    assert_mean(run_nuts(corrected).get_samples()["s"] ** -2, 1.5901)


def test_the_corrected_model_is_for_the_audited_data():
    def model(y=None):
        s = sample("s", dist.HalfNormal())
        sample("z", dist.Normal(), obs=None if y is None else y / s)

    corrected = audit(KEY, model, model_args=(corpus.Y,)).corrected
    assert audit(KEY, corrected, model_args=(corpus.Y.copy(),)).ok
    assert Predictive(corrected, num_samples=2)(KEY)["z"].shape == (2,)
    with pytest.raises(ReparamError, match="audited arguments"):
        logp(corrected, corpus.POSITIVE, s=1.0)
    traced = jax.jit(lambda y: logp(corrected, y, s=2.0))
    np.testing.assert_allclose(traced(corpus.Y), logp(model, corpus.Y, s=2.0) - 3 * np.log(2), 1e-6)
    assert np.isnan(traced(corpus.Y + 1))


@pytest.mark.parametrize("reference", [None, corpus.hierarchy])
def test_registered_transforms_are_audited_too(reference):
    spec = {"tau": "log", "theta": "non_centered"}
    assert audit(KEY, reparam.apply(corpus.hierarchy, spec), reference=reference).ok
    dropped = reparam.apply(corpus.hierarchy, spec, jacobian={"tau": False})
    (found,) = audit(KEY, dropped, reference=reference).findings
    assert (found.kind, found.sites[0]) == ("missing", "tau")
    assert "jacobian=" in found.fix


@pytest.mark.slow
def test_a_map_with_a_solver_keeps_its_own_derivative():
    spec = {"tau": reparam.Bijection(lambda x: x + jnp.log(x))}
    models = (reparam.apply(corpus.precision, spec, jacobian=keep) for keep in (True, False))
    assert [audit(KEY, model).status for model in models] == ["sound", "faulty"]


def test_nothing_to_impute_and_a_builtin_helper():
    at_least_one = partial(max, 1.0)

    def model():
        y = jnp.append(corpus.POSITIVE, flat("missing", shape=(0,)))
        sample(
            "z", dist.Normal(), obs=y / sample("s", dist.HalfNormal(at_least_one(0)).expand([5]))
        )

    assert audit(KEY, model).status == "faulty"


def test_a_model_with_no_latent_is_refused():
    with pytest.raises(ReparamError, match="no continuous latent"):
        audit(KEY, lambda: corpus.observe(1.0))


def test_naming_the_response_settles_it():
    def model(y, offset):
        power = sample("power", dist.Normal(0.5, 0.5))
        sample("z", dist.Normal(), obs=(y**power - 1) / power - offset)

    y, offset = corpus.POSITIVE, np.array([0.3, -1.0, 0.2, 2.0, 0.1])

    def status(response):
        return audit(KEY, model, response=response, model_args=(y, offset)).status

    found = [status(own) for own in (None, "y", y.copy(), ["offset"])]
    assert found == ["undecided", "faulty", "faulty", "sound"]
    with pytest.raises(ReparamError, match="Did you mean 'offset'"):
        status("ofset")
    with pytest.raises(ReparamError, match="does not enter"):
        status(2 * y)


def test_a_jitted_density_is_seen_and_nothing_stays_changed():
    prior = jax.jit(lambda x: dist.Gamma(3, 2).log_prob(x))
    before = dist.Gamma.log_prob, stats.norm.logpdf, jax.config.jax_enable_x64, prior(jnp.ones(()))

    def model():
        factor("lp", prior(jnp.exp(flat("u"))))

    assert audit(KEY, model).status == "faulty"
    after = dist.Gamma.log_prob, stats.norm.logpdf, jax.config.jax_enable_x64, prior(jnp.ones(()))
    assert after == before
    assert "name[" not in str(jax.make_jaxpr(prior)(jnp.ones(())))


def test_a_density_that_overflows_is_no_match():
    """With its logarithm forgotten, the term runs off to where rounding would hide any error."""

    def model():
        share = flat("share", constraints.unit_interval)
        sample("tau", dist.Gamma(3, 2), obs=share / (1 - share))
        factor("term", (1 - share) ** -2)
        corpus.observe((share / (1 - share)) ** -0.5)

    assert not audit(KEY, model, reference=corpus.precision).ok


@pytest.mark.slow
def test_a_term_partly_forgotten(x64):
    """The surgical deaths, with the factor ab left out of the Jacobian."""
    operations = np.array([47, 148, 119, 810, 211, 196, 148, 215, 207, 97, 256, 360])
    deaths = np.array([0, 18, 8, 46, 8, 13, 9, 31, 14, 8, 29, 24])

    def finish(a, b):
        factor("prior", -2.5 * jnp.log(a + b))
        sample("deaths", dist.BetaBinomial(a, b, operations), obs=deaths)

    def natural():
        finish(flat("a", constraints.positive), flat("b", constraints.positive))

    def by_hand(share):
        u, v = flat("u"), flat("v")
        a, b = (
            deterministic("a", jnp.exp(v) * sigmoid(u)),
            deterministic("b", jnp.exp(v) * sigmoid(-u)),
        )
        factor("jacobian", jnp.log(a) + share * jnp.log(b))
        finish(a, b)

    assert audit(KEY, lambda: by_hand(1), reference=natural).ok
    (found,) = audit(KEY, lambda: by_hand(0), reference=natural).findings
    assert (found.kind, set(found.sites)) == ("other", set("abuv"))

    def without_ab():
        u, v = flat("u"), flat("v")
        finish(jnp.exp(v) * sigmoid(u), jnp.exp(v) * sigmoid(-u))

    assert_mean(run_nuts(without_ab).get_samples()["v"], 3.155)


def test_constant_jacobians_raise_no_alarm():
    def model():
        sample("shifted", dist.Normal(), obs=2 * flat("x") + 1)
        sample(
            "residual",
            dist.Normal(),
            obs=corpus.Y - sample("b", dist.Normal()) * corpus.POSITIVE[:3],
        )

    report = audit(KEY, model)
    assert report.ok
    assert len(report.checked) == 2


def square():
    corpus.observe(deterministic("tau", sample("s", dist.Normal()) ** 2) ** -0.5)


def sum_of_two():
    corpus.observe(deterministic("tau", sample("g", dist.Gamma(1.5, 2).expand([2])).sum()) ** -0.5)


def with_a_mean():
    sample(
        "y",
        dist.Normal(sample("mu", dist.Normal()), sample("tau", dist.Gamma(3, 2)) ** -0.5),
        obs=corpus.Y,
    )


def above_one():
    u = flat("u")
    sample("tau", dist.Gamma(3, 2), obs=1 + jnp.exp(u))
    factor("term", u)
    corpus.observe((1 + jnp.exp(u)) ** -0.5)


@pytest.mark.parametrize(
    ("model", "words"),
    [(square, "many-to-one"), (sum_of_two, "2 dimensions to 1"),
     (with_a_mean, "not in the reference"), (above_one, "only a part")],
)  # fmt: skip
def test_no_bijection_to_the_reference(model, words):
    report = audit(KEY, model, reference=corpus.precision)
    assert report.status == "undecided"
    assert words in report.unchecked[0]


@pytest.mark.parametrize(
    ("prior", "words"), [(dist.Normal(), "outside its support"), (dist.Gamma(4, 2), "differ in x")]
)
def test_another_model_than_the_reference(prior, words):
    (found,) = audit(KEY, one_site(prior), reference=one_site(dist.Gamma(3, 2))).findings
    assert words in found.message


@pytest.mark.parametrize(("multiple", "kinds"), [(0, []), (1, ["doubled"])])
def test_a_heavy_tail_far_from_one(multiple, kinds):
    def model():
        variance = sample("variance", dist.InverseGamma(3, 2e8))
        deterministic("x", 1 / variance)
        factor("term", -2 * multiple * jnp.log(variance))

    report = audit(KEY, model, reference=one_site(dist.Gamma(3, 2e8)))
    assert ([finding.kind for finding in report.findings], report.unchecked) == (kinds, [])


def test_a_term_in_the_data_is_named_beside_a_reference():
    case = CASES["box-cox"]
    (found,) = audit(KEY, case.build("missing"), reference=case.build(None)).findings
    assert (found.kind, found.sites) == ("missing", ("z", "power"))


def test_a_fault_that_drives_the_bulk_to_where_slopes_underflow():
    incomes = 1e7 * corpus.MANY

    def model():
        power = sample("power", dist.Normal(0, 100))
        sample("z", dist.Normal(0, 1e-3), obs=(incomes**power - 1) / power)

    assert [finding.kind for finding in audit(KEY, model).findings] == ["missing"]


def test_rounded_constants_are_no_fault():
    y = 1e6 + 30 * np.random.default_rng(1).normal(size=20000)

    def summarized():
        factor("y", -len(y) * (y.mean().item() - flat("mu")) ** 2 / 1800)

    report = audit(
        KEY, summarized, reference=lambda: sample("y", dist.Normal(flat("mu"), 30), obs=y)
    )
    assert "rounding of their constants" in report.unchecked[0]
    assert not report.findings


def test_a_reference_site_that_the_model_lacks():
    with pytest.raises(ReparamError, match=r"Site 'tau'.*to_reference"):
        audit(KEY, CASES["to_reference"].build(None), reference=corpus.precision)


def test_names_stay_text(tmp_path):
    name = r"<b>$\nope$"
    report = audit(KEY, lambda: sample(name, dist.Gamma(3, 1), obs=jnp.exp(flat("u"))))
    assert "<b>" not in report._repr_html_()
    assert "&lt;b&gt;" in report._repr_html_()
    figure = report.plot()
    figure.savefig(tmp_path / "audit.png")
    # The term is missing, so the points lie flat where a right model's would rise.
    needed, supplied = figure.axes[0].collections[0].get_offsets().T
    assert np.ptp(needed) > 1
    assert np.ptp(supplied) == 0


def standard_pair(scale):
    sample("a", dist.Normal(0, scale))
    sample("b", dist.Normal(0, scale))


def half_plane(scale):
    u, v = flat("u"), flat("v")
    sample("a", dist.Normal(0, scale), obs=scale * (jnp.exp(u) - v))
    sample("b", dist.Normal(0, scale), obs=scale * (jnp.exp(u) + v))
    factor("term", u)


def polar(scale, turn=2 * np.pi):
    radius = sample("radius", dist.ImproperUniform(constraints.positive, (), ()))
    angle = sample("angle", dist.Uniform(0, turn))
    sample("a", dist.Normal(0, scale), obs=scale * radius * jnp.cos(angle))
    sample("b", dist.Normal(0, scale), obs=scale * radius * jnp.sin(angle))
    factor("term", jnp.log(radius))


@pytest.mark.parametrize("scale", [1e-4, 1e5])
@pytest.mark.parametrize(
    ("model", "is_onto"), [(half_plane, False), (lambda s: polar(s, np.pi), False), (polar, True)]
)
def test_a_map_of_several_sites_that_covers_half_the_support(model, is_onto, scale):
    report = audit(KEY, model, reference=standard_pair, model_args=(scale,))
    assert report.status == ("sound" if is_onto else "undecided")
    assert is_onto or "only a part" in report.unchecked[0]
