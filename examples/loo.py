# %% [markdown]
# # Comparing models of transformed data with LOO
#
# LOO scores a model by the log density that it gives each row, when fitted to the others. A density
# has units. A model of $\log y$ is scored per unit of $\log y$, and a model of $y$ per gram, so the
# two scores [cannot be compared](data.md). On the scale of $y$,
#
# $$\log p(y) = \log p(\log y) - \log y.$$
#
# The data here are 1,000 simulated weights in grams. They are normal, so we know which model should
# win.

# %%
import arviz_stats
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import reparam

y = np.random.default_rng(1).normal(3400, 700, 1000)


def model(data, loc, scale, transform=()):
    mu = numpyro.sample("mu", dist.Normal(loc, scale))
    sigma = numpyro.sample("sigma", dist.HalfNormal(scale))
    law = dist.Normal(mu, sigma)
    with numpyro.plate("row", len(data)):
        numpyro.sample("y", reparam.pushforward(law, transform) if transform else law, obs=data)


def fit(*arguments):
    return reparam.nuts(jax.random.key(0), model, model_args=arguments)


fits = {
    "normal": fit(y, 3000.0, 1500.0),
    "normal for log y": fit(np.log(y), 8.0, 0.8),
    "the same, through exp": fit(y, 8.0, 0.8, "exp"),
}
scores = {name: arviz_stats.loo(tree, pointwise=True) for name, tree in fits.items()}
for name, score in scores.items():
    mu = fits[name].posterior["mu"].values.mean()
    print(f"{name:22} elpd {score.elpd:8.1f}, mean of mu {mu:.3f}")

# %% [markdown]
# The second model seems to win by thousands. It is the same model as the third, with the same
# posterior, and the third loses. `pushforward` keeps the observed value in grams and puts the
# Jacobian in each row's log-likelihood, so only the first and the third may be compared.

# %% Both fitted densities, and each row's difference in score
rivals = {name: fits[name] for name in ("normal", "the same, through exp")}
print(arviz_stats.compare(rivals)[["elpd", "elpd_diff", "dse"]])

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
grid = np.linspace(500, 6500, 300)
left.hist(y, 25, density=True, color="0.85")
for tree, law, style in zip(rivals.values(), (dist.Normal, dist.LogNormal), ("-", "--")):
    mu, sigma = (tree.posterior[name].values.mean() for name in ("mu", "sigma"))
    left.plot(grid, np.exp(law(mu, sigma).log_prob(grid)), style, label=law.__name__)
left.set(xlabel="grams", ylabel="density")
left.legend()
gain = scores["normal"].elpd_i - scores["the same, through exp"].elpd_i
right.plot(y, gain, ".")
right.axhline(0, color="black", linewidth=1)
right.set(xlabel="grams", ylabel="elpd of Normal minus LogNormal")
figure.savefig("loo.png")

# %% [markdown]
# The log-normal is skewed, and the data are not. It gains a little on the heaviest rows, and pays
# far more for the lightest, which are far out in its short left tail.
#
# ## Exercises
#
# 1. Correct the second model's score without fitting it again.
# 2. Give the weights in tonnes. Who seems to win now, if the Jacobian is forgotten?
#
# ## Solutions
#
# **1.** The term involves no latent, so subtract $\sum \log y$. The result is the third model's
# score, up to Monte Carlo error.

# %%
print(f"{scores['normal for log y'].elpd - np.log(y).sum():.1f}")

# %% [markdown]
# **2.** A density per tonne is a million times one per gram, so the normal model gains $\log 10^6$
# for each row. The logarithms only shift, and their score stays as it was. The careless comparison
# now favours the normal by thousands. A verdict that changes with the units is the mark of a
# missing Jacobian.

# %%
in_tonnes = arviz_stats.loo(fit(y / 1e6, 3e-3, 1.5e-3)).elpd
print(f"normal {in_tonnes:.1f}, normal for log y {scores['normal for log y'].elpd:.1f}")
