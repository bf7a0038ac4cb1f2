import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

from reparam import NonCentered, OffsetMultiplier, ReparamError, apply
from tests.helpers import close, logp, one_site, schools, trace

WEIGHTS, POINT = np.linspace(0, 1, 8), np.linspace(-2, 3, 8)
PARENTS = {"mu": 3.0, "tau": 0.04}


def test_partial_centering_is_numpyros(tolerance):
    ours = apply(schools, {"theta": NonCentered(centered=WEIGHTS, name="theta_decentered")})
    theirs = handlers.reparam(schools, {"theta": LocScaleReparam(WEIGHTS)})
    values = {**PARENTS, "theta_decentered": POINT}
    close(logp(ours, **values), logp(theirs, **values), tolerance)
    close(
        trace(ours, **values)["theta"]["value"],
        trace(theirs, **values)["theta"]["value"],
        tolerance,
    )


@pytest.mark.parametrize(
    ("prior", "law"),
    [
        (dist.HalfNormal(100.0), stats.halfnorm(scale=10)),
        (dist.Uniform(4.0, 104.0), stats.uniform(2, 10)),
        (dist.LogNormal(4.0, 9.0), stats.norm(2, 3)),
    ],
)
def test_partial_centering_of_a_bounded_site(prior, law):
    close(logp(apply(one_site(prior), {"x": NonCentered(0.5)}), x_standard=3.0), law.logpdf(3))


@pytest.mark.parametrize("jacobian", [True, False])
def test_offset_and_multiplier_read_earlier_sites(jacobian, tolerance):
    spec = {
        "tau": "log",
        "theta": OffsetMultiplier(lambda latents: (latents["mu"] / 2, -(latents["tau"] ** -0.25))),
    }
    model = handlers.scope(apply(schools, spec, jacobian={"theta": jacobian}), "s")
    ours = logp(model, **{"s/mu": 3.0, "s/tau_log": np.log(0.04), "s/theta_raw": POINT})
    plain = logp(schools, **PARENTS, theta=1.5 - 5**0.5 * POINT) + np.log(0.04)
    close(ours, plain + jacobian * 4 * np.log(5), tolerance)


def test_offset_and_multiplier_in_a_scan():
    def model():
        sd = numpyro.sample("sd", dist.HalfNormal(1e-6))

        def step(last, _):
            return numpyro.sample("x", dist.Laplace(numpyro.deterministic("last", last), sd)), None

        scan(step, 1e3, None, length=8)

    walk = apply(model, {"x": OffsetMultiplier(lambda latents: (latents["last"], latents["sd"]))})
    # The steps are far below the resolution of the values.
    expected = stats.halfnorm.logpdf(1e-6, scale=1e-6) + stats.laplace.logpdf(POINT).sum()
    close(jax.jit(lambda z: logp(walk, sd=1e-6, x_raw=z))(jnp.asarray(POINT)), expected)


@pytest.mark.parametrize(
    ("site", "make", "cause"),
    [
        (
            "theta",
            lambda: OffsetMultiplier(lambda latents: (latents["nu"], 1)),
            "Did you mean 'mu'",
        ),
        (
            "mu",
            lambda: OffsetMultiplier(lambda latents: (0, latents["tau"])),
            "not an earlier site",
        ),
        ("mu", lambda: OffsetMultiplier(lambda latents: (latents["mu"], 1)), "not an earlier site"),
        ("mu", lambda: OffsetMultiplier(lambda latents: 1.0), "must return"),
        ("mu", lambda: OffsetMultiplier(0.0, 0.0), "not one-to-one"),
        ("tau", lambda: OffsetMultiplier(0.0, 2.0), "real site"),
        ("theta", lambda: OffsetMultiplier(np.zeros(3)), r"is \(3,\)"),
        ("theta", lambda: NonCentered(np.zeros(3) + 0.5), r"is \(3,\)"),
        ("theta", lambda: NonCentered(1.5), "from 0 to 1"),
    ],
)
def test_refusals(site, make, cause):
    with pytest.raises(ReparamError, match=cause):
        trace(apply(schools, {site: make()}))
