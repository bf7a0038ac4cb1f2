import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.nn import sigmoid
from numpyro import deterministic, factor, sample
from numpyro.distributions import constraints

import reparam
from reparam import ReparamError, audit
from tests.diagnostics import corpus
from tests.diagnostics.corpus import CASES, flat
from tests.helpers import KEY, assert_mean, run_nuts


@pytest.mark.parametrize("name", CASES)
def test_corpus(name, tolerance):
    case = CASES[name]
    options = {"reference": case.reference, "to_reference": case.to_reference}
    sound = audit(KEY, case.build(None), **options)
    assert sound.ok, sound
    assert sound.checked
    (found,) = audit(KEY, case.build(case.fault), **options).findings
    assert found.kind == case.fault
    assert case.site in found.sites
    assert "reparam." in found.fix


@pytest.mark.parametrize(
    ("fault", "mean"),
    [(None, 1.5901), ("missing", 1.0601), ("doubled", 2.1201), ("wrong_sign", 0.53)],
)
def test_what_each_fault_does(fault, mean):
    assert_mean(run_nuts(CASES["scale"].build(fault)).get_samples()["s"] ** -2, mean)


def test_the_fix_is_a_line_that_works():
    (found,) = audit(KEY, CASES["scale"].build("missing")).findings
    assert "precision_to_scale" in found.fix
    fixed = eval(found.fix, {"reparam": reparam, "natural_model": corpus.precision})
    assert audit(KEY, fixed, reference=corpus.precision).ok
    dropped = reparam.apply(corpus.precision, {"tau": "log"}, jacobian=False)
    assert audit(KEY, dropped, reference=corpus.precision).findings[0].kind == "missing"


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
        sample("residual", dist.Normal(), obs=corpus.Y - sample("b", dist.Normal()) * corpus.Y**2)

    report = audit(KEY, model)
    assert report.ok
    assert len(report.checked) == 2


@pytest.mark.parametrize("fold", [lambda x: x.sum(), lambda x: x**2])
def test_many_to_one(fold):
    report = audit(KEY, lambda: sample("g", dist.Normal(), obs=fold(flat("x", shape=(3,)))))
    assert report.ok
    assert "no Jacobian term exists" in report.unchecked[0]


def test_a_many_to_one_map_to_the_reference():
    def model():
        s = sample("s", dist.Normal())
        corpus.observe(deterministic("tau", s**2) ** -0.5)

    assert "no term exists" in audit(KEY, model, reference=corpus.precision).findings[0].message


def test_a_density_in_a_factor_is_listed():
    report = audit(KEY, CASES["prior in a factor"].build("missing"))
    assert "prior" in report.unchecked[0]
    assert "could not be checked" in str(report)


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
