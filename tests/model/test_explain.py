import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import reparam
from reparam import ReparamError, apply, explain, flows
from tests.helpers import KEY, close, logp, one_site, perturbed
from tests.model.test_handlers import walk
from tests.model.test_joint import SUM_AND_SHARE, two_gammas


def test_each_layer_has_its_term():
    report = explain(
        one_site(dist.Gamma(3, 2)), {"x": ["precision_to_scale", "log"]}, values={"x": 4.0}
    )
    first, second = report.lines
    assert first[:5] == ("x", "x_scale_log", "PrecisionToScale", "(0, inf)", "(0, inf)")
    close((first.log_det, second.log_det), (np.log(2 * 4**1.5), np.log(0.5)))
    assert "PrecisionToScale" in str(report)


def test_a_flow_is_listed_layer_by_layer():
    plain = one_site(dist.Gamma(3, 2).expand([2]).to_event())
    flow = perturbed(flows.coupling_flow(KEY, 2, layers=2), 0.1)
    model, x = apply(plain, {"x": ["log", flow]}), jnp.array([0.5, 2.0])
    report = explain(model, values={"x": x})
    assert [line.transform for line in report.lines] == [
        "Log",
        "ElementwiseAffine",
        "AffineCoupling 1",
        "AffineCoupling 2",
    ]
    close(report.total, logp(model, x_log_flow=flow(jnp.log(x))) - logp(plain, x=x))


def test_joint_scan_and_dropped_terms():
    report = explain(
        apply(two_gammas, {("a", "b"): SUM_AND_SHARE}, jacobian=False), values={"a": 1, "b": 3}
    )
    close(report.lines[0].log_det, np.log(4))
    assert report.total == 0
    assert "DROPPED" in str(report)
    close(explain(walk, {"x": "non_centered"}).total, 3 * np.log(2))


def test_applied_twice():
    once = apply(one_site(dist.Gamma(3, 2)), {"x": "precision_to_scale"})
    report = explain(once, {"x_scale": "log"}, values={"x": 4.0})
    close([line.log_det for line in report.lines], (np.log(16), np.log(0.5)))


def test_names_stay_text():
    report = explain(lambda: numpyro.sample("<i>", dist.Exponential()), {"<i>": reparam.Log()})
    assert "<i>" not in report._repr_html_()
    assert "&lt;i&gt;" in report._repr_html_()


def test_refusals():
    with pytest.raises(ReparamError, match="no transforms"):
        explain(two_gammas)
    with pytest.raises(ReparamError, match="Site 'c'"):
        explain(two_gammas, {"a": "log"}, values={"c": 1.0})
