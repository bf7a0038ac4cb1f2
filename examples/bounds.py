# %% [markdown]
# # Bounds that depend on other parameters
#
# Let `top` be Gamma(3, 1), and let $x$ be uniform from 0 to `top`. A sampler moves a real $u$, with
#
# $$x = \mathrm{top} \cdot \sigma(u), \qquad
# \log\left|\frac{dx}{du}\right| = \log \mathrm{top} + \log \sigma(u) + \log \sigma(-u).$$
#
# With a fixed bound, the first term is a constant, and it is a habit to leave it out. With a latent
# bound it is part of the density of `top`. There is no data here, so `top` must keep its prior,
# with the mean 3.

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import reparam

key = jax.random.key(0)


def natural():
    top = numpyro.sample("top", dist.Gamma(3, 1))
    numpyro.sample("x", dist.Uniform(0, top))


def by_hand():
    top = numpyro.sample("top", dist.Gamma(3, 1))
    u = numpyro.sample("u", dist.ImproperUniform(constraints.real, (), ()))
    x = numpyro.deterministic("x", top * jax.nn.sigmoid(u))
    numpyro.sample("x_prior", dist.Uniform(0, top), obs=x)
    numpyro.factor("jacobian", jax.nn.log_sigmoid(u) + jax.nn.log_sigmoid(-u))


report = reparam.audit(key, by_hand)
print(report.status, report.findings[0].fix, sep="\n")

# %% [markdown]
# The hand-written model divides the density of `top` by `top`, which makes it Gamma(2, 1).
#
# NUTS gets the natural model right. NumPyro's autoguides do not. They fix each site's map when they
# first run the model, so in training the bound on $x$ stays at the first value of `top`, and their
# Jacobian has no $\log \mathrm{top}$ either. Registering `"logit"` gives the guide a site with no
# bound to freeze.


# %% Draws of x and its bound, from two runs of NUTS and two of AutoNormal
def by_nuts(model):
    return reparam.nuts(key, model).posterior


def by_svi(model):
    guide = AutoNormal(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.005), Trace_ELBO(16))
    params = svi.run(key, 4000, progress_bar=False).params
    return guide.sample_posterior(key, params, sample_shape=(4000,))


runs = {
    "NUTS": by_nuts(natural),
    "NUTS, by hand": by_nuts(by_hand),
    "AutoNormal": by_svi(natural),
    'AutoNormal, "logit"': by_svi(reparam.apply(natural, {"x": "logit"})),
}
figure, axes = plt.subplots(1, 4, figsize=(12, 3.4), sharex=True, sharey=True, layout="constrained")
for axis, (name, draws) in zip(axes, runs.items()):
    top, x = np.ravel(draws["top"]), np.ravel(draws["x"])
    axis.plot(top, x, ".", markersize=2, alpha=0.4)
    axis.axline((0, 0), slope=1, color="black", linewidth=1)
    axis.set(title=f"{name}\nmean of top {top.mean():.1f}", xlabel="top", xlim=(0, 9), ylim=(0, 9))
axes[0].set_ylabel("x")
figure.savefig("bounds.png")

# %% [markdown]
# The first panel is right, and the last is as near as a normal guide gets. The two in the middle
# lean toward the origin. Nothing in them looks amiss: `sample_posterior` uses the true bound, so
# even the wrong guide's draws are all under the line.
#
# ## Exercises
#
# 1. In Stan, `real<lower=0, upper=top> x;` with no statement about `x` gives it a flat density. Is
#    that the natural model?
# 2. Add the missing term to `by_hand`. Then simplify the model until it has no factor.
#
# ## Solutions
#
# **1.** No. Uniform(0, `top`) has the density 1/`top`, and a flat one has 1. Integrating $x$ out
# then leaves a factor of `top`, so the mean is that of Gamma(4, 1). Every Jacobian is in place, and
# the fault is in the prior.


# %%
def flat():
    top = numpyro.sample("top", dist.Gamma(3, 1))
    numpyro.sample("x", dist.ImproperUniform(constraints.interval(0, top), (), ()))


print(f"mean of top {by_nuts(flat)['top'].values.mean():.1f}")

# %% [markdown]
# **2.** The term is $\log \mathrm{top}$, and it cancels the uniform's density. What is left is the
# logistic density of $u$, so the share $\sigma(u)$ is uniform whatever `top` is.


# %%
def as_a_share():
    top = numpyro.sample("top", dist.Gamma(3, 1))
    numpyro.deterministic("x", top * numpyro.sample("share", dist.Uniform(0, 1)))


print(reparam.audit(key, as_a_share, reference=natural).status)
