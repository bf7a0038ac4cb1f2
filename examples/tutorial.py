# %% [markdown]
# # Tutorial: radon in Minnesota
#
# Radon is a radioactive gas that seeps into houses from the soil. We have readings from 919 houses
# in 85 counties, and want to predict one in a county that was not surveyed. On the way, a plain run
# fails, and we find out why.
#
# The readings are from the US EPA's State Residential Radon Survey, as prepared by Gelman and Hill
# (2007) and distributed in the R package HLMdiag. They are in [`radon.csv`](../examples/radon.csv),
# in pCi/L. `floor` is 0 for a basement and 1 for the ground floor, and `log_uranium` describes the
# county's soil.

# %%
from pathlib import Path

import arviz_plots
import arviz_stats
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS

import reparam

# A notebook has no __file__, and finds the data in its own folder.
houses = pd.read_csv(Path(globals().get("__file__", "")).parent / "radon.csv")
county, names = pd.factorize(houses["county"])
data = {
    "uranium": houses.groupby(county)["log_uranium"].first().to_numpy(),
    "county": county,
    "floor": houses["floor"].to_numpy(),
    "radon": houses["radon"].to_numpy(),
}
print(houses.head(3))

# %% [markdown]
# ## The model
#
# Each county has its own level, which follows its uranium, and its own drop from the basement to
# the ground floor. The noise acts on the log scale. `pushforward` carries it through exp, so that
# predictions and LOO are in pCi/L.


# %%
def model(uranium, county, floor, radon=None, noise=dist.Normal):
    base = numpyro.sample("base", dist.Normal(1, 2))
    soil = numpyro.sample("soil", dist.Normal(0, 2))
    drop = numpyro.sample("drop", dist.Normal(0, 2))
    level_sd = numpyro.sample("level_sd", dist.HalfNormal(1))
    drop_sd = numpyro.sample("drop_sd", dist.HalfNormal(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    with numpyro.plate("counties", len(uranium)):
        levels = numpyro.sample("levels", dist.Normal(base + soil * uranium, level_sd))
        drops = numpyro.sample("drops", dist.Normal(drop, drop_sd))
    with numpyro.plate("houses", len(county)):
        log_radon = noise(levels[county] + drops[county] * floor, sigma)
        numpyro.sample("radon", reparam.pushforward(log_radon, "exp"), obs=radon)


# %% [markdown]
# ## A plain run fails

# %%
key, shown = jax.random.key(0), ["base", "soil", "drop", "level_sd", "drop_sd", "sigma"]


def run_nuts(model):
    mcmc = MCMC(
        NUTS(model), num_warmup=1000, num_samples=1000, num_chains=4, chain_method="vectorized"
    )
    mcmc.run(key, **data)
    return mcmc


def summarize(tree):
    table = arviz_stats.summary(tree, var_names=shown, round_to=2)
    print(table[["mean", "sd", "ess_bulk", "ess_tail", "r_hat"]].to_string())
    print(int(tree.sample_stats["diverging"].sum()), "divergences")


plain = run_nuts(model)
summarize(reparam.to_arviz(plain))

# %% [markdown]
# An ESS should be above 400 and an R-hat below 1.01. The two spreads between counties miss both.
#
# ## Ask why
#
# `diagnose` reads the draws that we have, and runs no new chain.

# %% The worst pair of elements, before and after the suggested spec
report = reparam.diagnose(plain)
for finding in report.findings:
    print(f"{finding.kind} in {finding.sites}: {finding.fix}")
report.plot().savefig("tutorial_diagnose.png")

# %% [markdown]
# Most counties have few houses, so their effects are held mainly by the prior, and must crowd
# together when their spread is small. That is [a funnel](lessons/funnel.md), and this model has
# two. The left panel shows the worse one. On the right are the same draws in the suggested
# coordinates, where the width no longer depends on the spread.
#
# ## Mend it
#
# The report's `spec` is a rewrite for `reparam.apply`. The model's code stays as it is, and so do
# the names in the draws.

# %%
summarize(reparam.to_arviz(run_nuts(reparam.apply(model, report.spec))))

# %% [markdown]
# Or skip the diagnosis, and let warm-up find the coordinates. `MCMC(reparam.NUTS(model), ...)` does
# that inside a script that you already have. `reparam.nuts` does the same, returns an ArviZ tree,
# and gives a verdict.

# %%
tree = reparam.nuts(key, model, model_kwargs=data, coords={"counties": names})
print(tree.attrs["verdict"])
summarize(tree)

# %% [markdown]
# ## Check the model in ArviZ
#
# A healthy run says that we have the model's posterior, and nothing about whether the model suits
# the data. For that, simulate the survey again, and see where each real reading falls among the
# predictions that were made without it.

# %% Calibration of the leave-one-out predictions, with normal noise
tree = reparam.predict(key, model, tree, model_kwargs=data)
plot = arviz_plots.plot_loo_pit(tree, figure_kwargs={"figsize": (7, 3.6), "layout": "constrained"})
plot.savefig("tutorial_check.png")

# %% [markdown]
# For a good model the curve stays near zero, and ArviZ's test says that this one does not. The
# points marked at the far left are readings much lower than the model thinks possible. They make
# the normal too wide for the rest, which is why the curve dips and then rises.
#
# ## Compare with LOO
#
# That suggests noise with heavier tails.


# %%
def heavy_tailed(**data):
    df = numpyro.sample("df", dist.Gamma(2, 0.1))
    model(**data, noise=lambda loc, scale: dist.StudentT(df, loc, scale))


robust = reparam.nuts(key, heavy_tailed, model_kwargs=data, coords={"counties": names})
print(robust.attrs["healthy"], f"df {robust.posterior['df'].values.mean():.1f}")
ranking = arviz_stats.compare({"normal": tree, "Student's t": robust})
print(ranking[["elpd", "elpd_diff", "dse"]])
for fit in (tree, robust):
    print(int((arviz_stats.loo(fit, pointwise=True).pareto_k > 0.7).sum()), "houses with a high k")

# %% [markdown]
# Student's t predicts better, by about two standard errors of the difference. ArviZ may warn of a
# high Pareto k: where one house says much about its county, its own score is rough. Here those are
# too few to change the order.
#
# ## Predict for a new county
#
# Pass the new county's data, and name the sites that must be drawn afresh in `resample`. Here are
# two houses on soil that is rich in uranium. The EPA advises action above 4 pCi/L.

# %%
new = {"uranium": np.array([0.4]), "county": np.array([0, 0]), "floor": np.array([0, 1])}
forecast = reparam.predict(
    key, heavy_tailed, robust, model_kwargs=new, resample=["levels", "drops"], predictions=True
)
radon = forecast["predictions"]["radon"].values.reshape(-1, 2)
for place, draws in zip(("basement", "ground floor"), radon.T):
    low, middle, high = np.quantile(draws, [0.05, 0.5, 0.95])
    print(f"{place}: {middle:.1f} ({low:.1f} to {high:.1f}), {(draws > 4).mean():.0%} above 4")

# %% [markdown]
# The intervals hold the doubt about the county as well as that about the house. Report quantiles
# here, since the exponential of a Student's t has no mean.
#
# ## Next
#
# - [Automatic coordinates](tuning.md) describes the verdict, and
#   [Running and predicting](sampling.md) the kernel and `predict`.
# - [Transforms](transforms.md) shows how to choose coordinates yourself.
# - [The lessons](lessons/README.md) explain the failures.
