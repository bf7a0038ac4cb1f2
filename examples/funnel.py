"""Neal's funnel: centered, non-centered and tuned."""

import arviz_stats
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import reparam
from reparam import plots


def funnel():
    v = numpyro.sample("v", dist.Normal(0, 3))
    with numpyro.plate("i", 9):
        numpyro.sample("x", dist.Normal(0, jnp.exp(v / 2)))


def run_nuts(model):
    mcmc = MCMC(
        NUTS(model), num_warmup=1000, num_samples=1000, num_chains=4, chain_method="vectorized"
    )
    mcmc.run(jax.random.key(0), extra_fields=("num_steps",))
    return reparam.to_arviz(mcmc)


runs = {
    "centered": run_nuts(funnel),
    "non-centered": run_nuts(reparam.apply(funnel, {"x": "non_centered"})),
    "tuned": reparam.nuts(jax.random.key(0), funnel),
}
print("The true standard deviation of v is 3.")
for name, tree in runs.items():
    v, gradients = tree.posterior["v"], int(tree.sample_stats["n_steps"].sum())
    ess = float(arviz_stats.ess(tree)["v"])
    spread = f"sd {float(v.std()):.2f}, least {float(v.min()):6.1f}"
    print(f"{name:13} {spread}, {1000 * ess / gradients:5.1f} ESS per 1,000 gradients")
print(runs["tuned"].attrs["tuning"])

plots.draws(runs, "x", "v").savefig("funnel.png")
print("Saved funnel.png")
