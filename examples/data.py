# %% [markdown]
# # Transformed data and many-to-one maps
#
# A normal model for $\log y$ gives a density of $\log y$. The density of $y$ is that divided by
# $y$. The figure has Normal(2, 1) on both scales, and the heights at which it scores the data (3,
# 8, 20).

# %% The same model and the same three data, on both scales
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import reparam

y, normal = np.array([3.0, 8.0, 20.0]), dist.Normal(2, 1)
scales = {
    "log y": (normal, np.log(y), np.linspace(-1, 5, 300)),
    "y": (reparam.pushforward(normal, "exp"), y, np.linspace(0.05, 30, 300)),
}
figure, axes = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained")
for axis, (name, (law, data, grid)) in zip(axes, scales.items()):
    axis.plot(grid, np.exp(law.log_prob(grid)))
    axis.stem(data, np.exp(law.log_prob(data)), "C1", basefmt=" ")
    title = f"log-likelihood {law.log_prob(data).sum():.3f}"
    axis.set(title=title, xlabel=name, ylabel="density", ylim=(0, None))
figure.savefig("data.png")

# %% [markdown]
# The two log-likelihoods differ by $\sum \log y = 6.174$. That involves no latent, so the posterior
# is the same. It matters when [models are compared](loo.md).
#
# If the map depends on a latent, the term changes the posterior too. For Box-Cox,
# $z = (y^\lambda - 1)/\lambda$ needs $(\lambda - 1) \sum \log y$. Without it, $\lambda$ is drawn to
# whatever squeezes the data most.


# %%
def box_cox(y):
    power = numpyro.sample("power", dist.Uniform(0.1, 2))
    numpyro.sample("z", dist.Normal(2, 1), obs=(y**power - 1) / power)
    return power


report = reparam.audit(jax.random.key(0), box_cox, model_args=(y,))
print(report.status, report.findings[0].kind)

# %% [markdown]
# When several values of $x$ give the same $y$, each brings its own share:
#
# $$p_Y(y) = \sum_{f(x) = y} \frac{p_X(x)}{|f'(x)|}.$$
#
# For the square of a standard normal, the two roots give $2\phi(\sqrt y)/(2\sqrt y)$, which is
# chi-squared with one degree of freedom. That is a density, but no change of coordinates: $y$ does
# not tell the sign of $x$, so `apply` refuses it.

# %%
square = reparam.pushforward(dist.Normal(), "square")
print(f"{square.log_prob(1.5):.4f} {stats.chi2.logpdf(1.5, 1):.4f}")

# %% [markdown]
# ## Exercises
#
# 1. Add the Box-Cox term as a `factor`, and make the audit pass.
# 2. Push Uniform(-1, 2) through `"abs"`, and explain the step in its density.
#
# ## Solutions
#
# **1.** Each row has $dz/dy = y^{\lambda - 1}$.


# %%
def mended(y):
    numpyro.factor("jacobian", (box_cox(y) - 1) * jnp.log(y).sum())


print(reparam.audit(jax.random.key(0), mended, model_args=(y,)).status)

# %% [markdown]
# **2.** Below 1, both $y$ and $-y$ are possible, and each brings 1/3. From 1 to 2 only $y$ is.

# %%
print(np.exp(reparam.pushforward(dist.Uniform(-1, 2), "abs").log_prob(np.array([0.5, 1.5]))))
