# %% [markdown]
# # Why density is divided by stretch
#
# Let $Y = f(X)$. A map moves probability, and neither makes nor destroys it. If $f$ increases, then
# $Y \le f(x)$ exactly when $X \le x$, so $F_Y(f(x)) = F_X(x)$. Differentiating in $x$ gives
# $p_Y(f(x)) f'(x) = p_X(x)$.

# %% Equal areas before and after exp
import numpy as np
import numpyro.distributions as dist

import reparam
from reparam import plots

plots.equal_areas(dist.Normal(0, 0.6), "exp", (0.7, 0.9)).savefig("stretch_increasing.png")

# %% [markdown]
# The shaded band gets wider, so it must get lower. If $f$ decreases, then $F_Y(f(x)) = 1 - F_X(x)$,
# and so $p_Y(f(x)) f'(x) = -p_X(x)$. Now $f'$ is negative, and both cases read
#
# $$p_Y(y) = \frac{p_X(x)}{|f'(x)|}.$$
#
# Here $x^{-1/2}$ takes a band on the right of a Gamma(3, 2) to the left. It gets narrower, and so
# higher.

# %% Equal areas before and after a decreasing map
figure = plots.equal_areas(dist.Gamma(3, 2), "precision_to_scale", (0.6, 0.8))
figure.savefig("stretch_decreasing.png")

# %% [markdown]
# Normal(0, 1) through exp is LogNormal(0, 1), whose density has the factor $1/y$. Without that
# factor the curve has the area $e^{1/2}$, and the shape of LogNormal(1, 1). A sampler ignores the
# area, so it draws from that wrong law without complaint.

# %%
y = np.geomspace(1e-4, 1e4, 20_001)
density = np.exp(reparam.pushforward(dist.Normal(), "exp").log_prob(y))
forgotten = np.exp(dist.Normal().log_prob(np.log(y)))
area = np.trapezoid(forgotten, y)
gap = np.abs(forgotten / area - np.exp(dist.LogNormal(1, 1).log_prob(y))).max()
print(f"With 1/y the area is {np.trapezoid(density, y):.4f}, and without it {area:.4f}.")
print(f"Rescaled, the wrong curve is LogNormal(1, 1) to within {gap:.0e}.")

# %% [markdown]
# ## Exercises
#
# 1. Push Uniform(0, 1) through $2x + 1$. What is the density?
# 2. Push it through $-\log x$, and name the law.
#
# ## Solutions
#
# **1.** Every band is stretched by 2, so the density is 1/2 on (1, 3).
#
# **2.** Here $|f'(x)| = 1/x$, so $p_Y(y) = x = e^{-y}$. That is Exponential(1), whose log density
# at 2 is -2.

# %%
line = reparam.pushforward(dist.Uniform(), reparam.Affine(1, 2))
waiting = reparam.pushforward(dist.Uniform(), ["log", reparam.Affine(0, -1)])
print(f"{np.exp(line.log_prob(2.0)):.3f} {waiting.log_prob(2.0):.3f}")
