# %% [markdown]
# # The funnel
#
# In Neal's funnel, $v$ is Normal(0, 3) and each $x$ is Normal(0, $e^{v/2}$). The width of $x$
# changes 400-fold between $v = -6$ and $v = 6$. No one step size suits both ends, so NUTS diverges
# in the neck or stays out of it.
#
# Put $z = x/e^{v/2}$. The Jacobian $e^{v/2}$ cancels the prior's normalizer, and leaves $z$
# standard normal whatever $v$ is. That is non-centering.

# %% Draws in three sets of coordinates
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
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(0), extra_fields=("num_steps",))
    return reparam.to_arviz(mcmc)


runs = {
    "centered": run_nuts(funnel),
    "non-centered": run_nuts(reparam.apply(funnel, {"x": "non_centered"})),
    "tuned": reparam.nuts(jax.random.key(0), funnel),
}
for name, tree in runs.items():
    v, gradients = tree.posterior["v"], int(tree.sample_stats["n_steps"].sum())
    ess = float(arviz_stats.ess(tree)["v"])
    spread = f"sd of v {float(v.std()):.2f}, least {float(v.min()):5.1f}"
    print(f"{name:13} {spread}, {1000 * ess / gradients:5.1f} ESS per 1,000 gradients")
plots.draws(runs, "x", "v").savefig("funnel.png")

# %% [markdown]
# The true standard deviation of $v$ is 3. The centered run lacks the bottom of the funnel, so its
# draws are wrong, and not only slow. The other two reach it. `reparam.nuts` was told nothing, and
# found the same coordinates.
#
# The next two lessons show [why the sampler fails there](leapfrog.md), and
# [when non-centering is the wrong cure](centering.md).
#
# ## Exercises
#
# 1. What share of the mass lies below the least $v$ of the centered run?
# 2. Without its Jacobian, non-centering divides the density by $e^{v/2}$ for each of the nine $x$.
#    What is the law of $v$ then?
#
# ## Solutions
#
# **1.** It is the normal CDF there. A sound run of 4,000 draws leaves out about 1 part in 4,000.

# %%
print(f"{dist.Normal(0, 3).cdf(float(runs['centered'].posterior['v'].min())):.1%}")

# %% [markdown]
# **2.** Completing the square in $-v^2/18 - 9v/2$ gives a normal with the same spread and the mean
# $-40.5$. It is a perfect target for NUTS, and no diagnostic objects.

# %%
wrong = run_nuts(reparam.apply(funnel, {"x": "non_centered"}, jacobian=False))
print(f"mean {wrong.posterior['v'].values.mean():.1f}")
