"""Transformed data need a Jacobian too, and a many-to-one map needs a sum."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import reparam
from reparam import plots

y = np.array([3.0, 8.0, 20.0])
print(f"Normal(2, 1) scores log y at {dist.Normal(2, 1).log_prob(np.log(y)).sum():.4f}.")
likelihood = reparam.pushforward(dist.Normal(2, 1), "exp")
print(f"Pushed through exp, it scores y at {likelihood.log_prob(y).sum():.4f}.")


def box_cox():
    power = numpyro.sample("power", dist.Uniform(0.1, 2))
    numpyro.sample("z", dist.Normal(2, 1), obs=(y**power - 1) / power)


print(reparam.audit(jax.random.key(0), box_cox), end="\n\n")

square = reparam.pushforward(dist.Normal(), "square")
print(f"Normal(0, 1) squared has the log density {square.log_prob(1.5):.4f} at 1.5.")
print(f"Chi-squared has {stats.chi2.logpdf(1.5, 1):.4f}.")
try:
    reparam.explain(lambda: numpyro.sample("x", dist.Normal()), {"x": "square"})
except reparam.ReparamError as error:
    print(error)

plots.coordinates(dist.Normal(2, 0.5), {"log y": None, "y": "exp"}).savefig("data.png")
print("Saved data.png")
