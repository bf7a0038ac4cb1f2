# %% [markdown]
# # The mode moves and the median does not
#
# The median is a statement about probability: half lies on each side. A monotone map keeps that, so
# the median of $f(X)$ is $f$ of the median.
#
# The mode is a statement about density, which depends on the ruler. For Gamma($a$, $b$), the
# density $x^{a-1} e^{-bx}$ peaks at $(a - 1)/b$. In $u = \log x$ the Jacobian adds a factor $x$,
# and $x^a e^{-bx}$ peaks at $a/b$. For Gamma(3, 2) these are 1.0 and 1.5.

# %% Both modes and the median, in both coordinates
import jax
import numpyro
import numpyro.distributions as dist

import reparam
from reparam import plots

prior = dist.Gamma(3, 2)
plots.mode_and_median(prior, "log").savefig("mode.png")

# %% [markdown]
# A point estimate by optimization must therefore name its coordinates. `reparam.find_map` uses the
# model's own unless you pass `space="coordinates"`. NumPyro's `AutoDelta` on an applied model finds
# the mode of the new sites.


# %%
def mode(transform, space="coordinates"):
    model = reparam.apply(lambda: numpyro.sample("x", prior), {"x": transform})
    return reparam.find_map(jax.random.key(0), model, space=space)["x"]


print(
    f"The mode of x is {mode('log', 'model'):.3f}, and that of log x is at x = {mode('log'):.3f}."
)

# %% [markdown]
# ## Exercises
#
# 1. Derive the mode of Gamma(3, 2) under `"precision_to_scale"`.
# 2. Can a monotone map put the mode at any point that you like?
#
# ## Solutions
#
# **1.** For $y = x^p$ the Jacobian adds the factor $x^{1-p}$, so the peak is at $x = (a - p)/b$.
# With $p = -1/2$ that is 1.75.
#
# **2.** Yes. By the same formula, $p = 3 - 2m$ puts it at any $m > 0$, with the logarithm in place
# of $p = 0$. Here is $m = 4$, which is beyond the 98% quantile.

# %%
print(f"{mode('precision_to_scale'):.3f} {mode(reparam.Power(-5)):.3f}")
