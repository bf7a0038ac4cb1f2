import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.infer import MCMC, NUTS, HMCGibbs
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

import reparam
from tests.helpers import KEY, assert_mean, close, logp


def pair():
    sample("x", dist.Normal(sample("rate", dist.Gamma(3, 1)), 2.0))


@pytest.mark.parametrize("name", ["x", "x_affine"])
def test_loc_scale_reparam_on_a_registered_site(name):
    model = reparam.apply(pair, {"x": reparam.Affine(0, 2)})
    with pytest.raises(reparam.ReparamError, match=r"Site 'x'.*LocScaleReparam"):
        logp(handlers.reparam(model, {name: LocScaleReparam(0)}), rate=1.0, x_affine=0.0)


def test_loc_scale_reparam_beside_one():
    model = handlers.reparam(reparam.apply(pair, {"rate": "log"}), {"x": LocScaleReparam(0)})
    close(
        logp(model, rate_log=0.3, x_decentered=1.0),
        stats.loggamma.logpdf(0.3, 3) + stats.norm.logpdf(1),
    )


def gibbs(spec, site, draw):
    kernel = HMCGibbs(
        NUTS(reparam.apply(pair, spec)),
        lambda rng_key, gibbs_sites, hmc_sites: {site: draw(hmc_sites).sample(rng_key)},
        [site],
    )
    mcmc = MCMC(kernel, num_warmup=200, num_samples=2000, progress_bar=False)
    mcmc.run(KEY)
    return mcmc


def test_a_gibbs_block_takes_the_new_name():
    spec = {"x": reparam.Affine(0, 2)}
    with pytest.raises(reparam.ReparamError, match=r"Site 'x'.*Gibbs.*'x_affine'"):
        gibbs(spec, "x", lambda sites: dist.Normal(sites["rate"], 2.0))
    mcmc = gibbs(spec, "x_affine", lambda sites: dist.Normal(2 * sites["rate"], 4.0))
    assert_mean(reparam.to_arviz(mcmc)["posterior"]["x"], 3.0)
