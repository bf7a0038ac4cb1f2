# %% [markdown]
# # How VI fails, and how coordinates change its answer
#
# A correct MCMC run gives the same answer in any coordinates. Variational inference does not.
# `AutoNormal` fits an independent normal to each coordinate, so new coordinates are a new family of
# approximations.
#
# It minimizes $\mathrm{KL}(q \,\|\, p) = E_q[\log q - \log p]$. That charges $q$ heavily for mass
# where the posterior has none, and hardly at all for mass that it misses. So when the shape does
# not fit, $q$ shrinks to fit inside.
#
# ## A ridge
#
# In a regression on $x$ from 5 to 8, the intercept and the slope trade off. With the $R$ of the
# design's QR decomposition, $R\beta$ has independent elements.

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

import reparam

key, design = jax.random.key(0), np.column_stack([np.ones(40), np.linspace(5, 8, 40)])
y = np.random.default_rng(0).normal(design @ [1, 0.5])


def line():
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]).to_event())
    numpyro.sample("y", dist.Normal(design @ beta, 1), obs=y)


def fit(model):
    """Draws from a trained AutoNormal, and its ELBO."""
    guide, adam = AutoNormal(model), optax.adam(optax.cosine_decay_schedule(0.1, 5000))
    result = SVI(model, guide, adam, Trace_ELBO(16)).run(key, 5000, progress_bar=False)
    return guide.sample_posterior(key, result.params, sample_shape=(4000,)), -result.losses[
        -500:
    ].mean()


rotated = reparam.apply(line, {"beta": reparam.Linear(np.linalg.qr(design).R)})
lines = {"as written": fit(line), "QR": fit(rotated)}
covariance = np.linalg.inv(design.T @ design + np.eye(2) / 100)
print(f"exact: the slope's sd is {covariance[1, 1] ** 0.5:.3f}")
for name, (draws, _) in lines.items():
    print(f"{name}: {draws['beta'][:, 1].std():.3f}")

# %% [markdown]
# ## A funnel
#
# In the eight schools (Rubin 1981), the effects must crowd together when their spread $\tau$ is
# small. Independent normals cannot do that, so the centered fit gives up the small values of
# $\tau$. The exact posterior of $\tau$ has a closed form, since the rest is normal.

# %% AutoNormal in two coordinates, beside the exact posterior, for a ridge and a funnel
effects = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def schools():
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", 8):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("y", dist.Normal(theta, errors), obs=effects)


standard = reparam.apply(schools, {"theta": "non_centered"})
funnels = {"centered": fit(schools), "non-centered": fit(standard)}
grid = np.linspace(-4, 4, 200)
marginal = [stats.multivariate_normal(cov=25 + np.diag(errors**2 + t**2)) for t in np.exp(grid)]
exact = [m.pdf(effects) for m in marginal] * stats.halfcauchy.pdf(np.exp(grid), 0, 5) * np.exp(grid)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
angle = np.linspace(0, 2 * np.pi, 100)
circle = 2.45 * np.column_stack([np.cos(angle), np.sin(angle)])
outline = covariance @ design.T @ y + circle @ np.linalg.cholesky(covariance).T
left.plot(*outline.T, color="black", label="exact 95% region")
right.plot(grid, exact / np.trapezoid(exact, grid), color="black", label="exact")
for color, (name, (draws, _)) in zip(("C0", "C1"), reversed(lines.items())):
    left.plot(*draws["beta"][:500].T, ".", color=color, markersize=3, label=name)
for color, (name, (draws, _)) in zip(("C0", "C1"), reversed(funnels.items())):
    right.hist(np.log(draws["tau"]), 40, density=True, color=color, alpha=0.6, label=name)
left.set(xlabel="intercept", ylabel="slope")
right.set(xlabel=r"$\log\tau$", ylabel="density", xlim=(-4, 4))
left.legend()
right.legend()
figure.savefig("guides.png")

# %% [markdown]
# As written, the regression's fit is in the right place and far too sure of itself. In QR
# coordinates it is exact. The centered fit of the schools is both too narrow and misplaced. The
# non-centered one is much better, but no normal has that long left tail.
#
# Every one of these losses converged. `reparam.vi` checks a fit against short chains, and says what
# is off:

# %%
tree = reparam.vi(key, line, AutoNormal)
print(tree.attrs["verdict"])

# %% [markdown]
# ## Exercises
#
# 1. For a normal posterior with the correlation $\rho$, show that the fit's standard deviations are
#    too small by the factor $\sqrt{1 - \rho^2}$. Check it on the slope.
# 2. With no exact answer at hand, how could you tell which coordinates gave the better fit?
#
# ## Solutions
#
# **1.** With the precision matrix $P$, the part of the divergence that depends on a scale $s_i$ is
# $P_{ii} s_i^2 / 2 - \log s_i$. It is least at $s_i^2 = 1/P_{ii}$. That is the variance of one
# element given the other, $\sigma_i^2 (1 - \rho^2)$.

# %%
rho = covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])
print(f"rho is {rho:.3f}, which predicts {np.sqrt(covariance[1, 1] * (1 - rho**2)):.3f}")

# %% [markdown]
# **2.** The ELBO is the log evidence less the divergence. With its Jacobian, a change of
# coordinates leaves the evidence as it is, so the higher ELBO is the closer fit. It does not say
# whether that one is close enough.

# %%
for name, (_, elbo) in (lines | funnels).items():
    print(f"{name}: ELBO {elbo:.1f}")
