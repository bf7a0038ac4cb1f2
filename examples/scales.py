# %% [markdown]
# # Scale, log-scale and precision
#
# A precision $\tau$, a scale $s = \tau^{-1/2}$ and $u = \log s$ describe the same noise. Since
# $|d\tau/ds| = 2s^{-3}$ and $|ds/du| = s$,
#
# $$p(s) = p_\tau(s^{-2})\,2s^{-3}, \qquad p(u) = p_\tau(e^{-2u})\,2e^{-2u}.$$

# %% Gamma(3, 2) in three coordinates
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import reparam
from reparam import plots

coordinates = {
    "precision": None,
    "scale": "precision_to_scale",
    "log scale": ["precision_to_scale", "log"],
}
plots.coordinates(dist.Gamma(3, 2), coordinates).savefig("scales_prior.png")

# %% [markdown]
# So no prior is flat in itself. Flat in $\tau$ means $s^{-3}$, which favours small scales. Flat in
# $u$ means $1/s$.

# %% Each flat prior, seen in the other coordinates
plots.flat_priors(coordinates, limits=(0.1, 10)).savefig("scales_flat.png")

# %% [markdown]
# Sampling $s$ without the factor $2s^{-3}$ divides the density of $\tau$ by $\tau^{3/2}$, which
# turns Gamma($a$, $b$) into Gamma($a - 3/2$, $b$). With the data below, the exact posterior mean of
# $\tau$ falls from 1.590 to 1.060. That is a well-behaved distribution, and every usual diagnostic
# passes.


# %% The posterior with and without the Jacobian
def model(y, shape=3.0):
    tau = numpyro.sample("tau", dist.Gamma(shape, 2))
    numpyro.sample("y", dist.Normal(0, tau**-0.5), obs=y)


key, y, spec = jax.random.key(0), np.array([0.6, -1.1, 0.3]), {"tau": "precision_to_scale"}
report = reparam.compare(key, model, spec, model_args=(y,), num_samples=2000)
print(report)
report.plot().savefig("scales_dropped.png")

# %% [markdown]
# Simulation from the prior does expose it. The true $\tau$ ranks too high among the draws, so the
# ECDF of the ranks runs below the uniform one, and leaves the envelope in which a right model would
# stay.

# %% The rank ECDF of the wrong model, below its envelope
wrong = reparam.apply(model, spec, jacobian=False)
calibration = reparam.calibrate(key, wrong, model_args=(y,))
print(calibration)
calibration.plot().savefig("scales_calibration.png")

# %% [markdown]
# ## Exercises
#
# 1. With no data, for which shapes $a$ does the target become improper without the term?
# 2. About how many observations does it take to hide the fault from `calibrate`?
#
# ## Solutions
#
# **1.** The wrong shape is $a - 3/2$, which must be positive. So the target is improper for
# $a \le 3/2$.

# %%
prior = reparam.compare(key, model, spec, model_args=(y[:0], 1.0), reweight=True)
print(prior.improper)

# %% [markdown]
# **2.** After $n$ observations the posterior's shape is $3 + n/2$. Losing 3/2 of it moves the mean
# by $1.5 / \sqrt{3 + n/2}$ standard deviations. Set that equal to the least shift that the test
# finds. The answer shows why calibration should use small data sets.

# %%
print(f"{2 * ((1.5 / calibration.detectable_shift) ** 2 - 3):.0f} observations")
