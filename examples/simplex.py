# %% [markdown]
# # Simplexes, ordered vectors and Cholesky factors
#
# These sets constrain several numbers together. The recipe is always the same: count the numbers
# that are free, map that many reals onto them, and take the determinant between the two.
#
# | Set | Free numbers | From the coordinates $y$ | Determinant |
# | --- | --- | --- | --- |
# | Simplex | $K - 1$ | $x = \mathrm{softmax}(y, 0)$ | $\prod_{i=1}^K x_i$ |
# | Ordered | $K$ | $x_1 = y_1$, $x_i = x_{i-1} + e^{y_i}$ | $\prod_{i>1} (x_i - x_{i-1})$ |
# | Covariance | $d(d + 1)/2$ | $LL^T$, $L_{ii} = e^{y_{ii}}$ | $2^d \prod_i L_{ii}^{d - i + 2}$ |
#
# The last two Jacobians are [triangular](triangular.md). That of the simplex is
# $\mathrm{diag}(x) - xx^T$ over the first $K - 1$ parts, and the matrix determinant lemma brings in
# the last part. Here are all three, by hand and from `explain`.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

import reparam


def model():
    numpyro.sample("shares", dist.Dirichlet(jnp.array([3.0, 4.0, 8.0])))
    cuts = numpyro.sample("cuts", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    numpyro.factor("cuts_prior", dist.Normal().log_prob(cuts).sum())
    numpyro.sample("covariance", dist.Wishart(10, jnp.eye(2)))


spec = {"shares": "alr", "cuts": "ordered", "covariance": "log_cholesky"}
shares, cuts, factor = np.array([0.2, 0.3, 0.5]), np.array([-1, 2.0]), np.array([[2, 0], [1, 3.0]])
values = {"shares": shares, "cuts": cuts, "covariance": factor @ factor.T}
by_hand = [shares.prod(), np.diff(cuts).prod(), 4 * factor[0, 0] ** 3 * factor[1, 1] ** 2]
for line, determinant in zip(reparam.explain(model, spec, values=values).lines, by_hand):
    print(f"{line.site:11} {line.log_det:7.4f}, and by hand {np.log(determinant):7.4f}")

# %% [markdown]
# Each determinant goes to zero at the edge of its set. The figure shows why: it sends an even grid
# of coordinates into each set, and the cells crowd against the edge. For the covariance, the first
# variance is held at 1.

# %% An even grid of coordinates, in a simplex, an ordered pair and a covariance
a, b = np.meshgrid(np.linspace(-3, 3, 13), np.linspace(-3, 3, 100))
grid = np.concatenate([np.stack([a.T, b.T], -1), np.stack([b.T, a.T], -1)])
matrices = reparam.LogCholesky().inv(np.insert(grid / 2, 1, 0, axis=-1))
images = {
    ("simplex", "$x_1$", "$x_2$"): reparam.AdditiveLogRatio().inv(grid)[..., :2],
    ("ordered pair", "$x_1$", "$x_2$"): reparam.Ordered().inv(grid * [1, 0.75] - [0, 0.5]),
    ("covariance", r"$\Sigma_{21}$", r"$\Sigma_{22}$"): matrices[..., 1, :],
}
t = np.linspace(-3, 3, 100)
edges = [([0, 1, 0, 0], [0, 0, 1, 0]), (t, t), (t / 2, t**2 / 4)]
figure, axes = plt.subplots(1, 3, figsize=(11, 3.8), layout="constrained")
for axis, ((title, x, y), image), edge in zip(axes, images.items(), edges):
    axis.plot(*image.T, color="C0", linewidth=0.7)
    axis.plot(*edge, color="black", linewidth=2)
    axis.set(title=title, xlabel=x, ylabel=y)
axes[2].set_ylim(-0.2, 5)
figure.savefig("simplex.png")

# %% [markdown]
# Without the Jacobian, every cell counts as if it were the same size, so the mass is pushed toward
# the black edges: empty parts, ties, and singular matrices. For a simplex, Dirichlet($\alpha$)
# becomes Dirichlet($\alpha - 1$). The first share's mean should fall from 3/15 to 2/12.


# %%
def dropping(site):
    return reparam.compare(jax.random.key(0), model, spec, jacobian={site: False}, reweight=True)


def means(site, quantity):
    shift = next(s for s in dropping(site).shifts if s.quantity == quantity)
    return f"{quantity}: {shift.correct:.3f} with the Jacobian, {shift.dropped:.3f} without"


print(means("shares", "shares[0]"))

# %% [markdown]
# NumPyro adds these terms by itself when a site declares its support. You need them only when you
# build such a value by hand, and then state a density on it.
#
# ## Exercises
#
# 1. Drop the term of the ordered pair. What happens to the gap between the two?
# 2. Under Wishart($\nu$, $I$), $\Sigma_{11} = L_{11}^2$ is chi-squared with $\nu$ degrees of
#    freedom. What is it without the term, for $d = 2$?
#
# ## Solutions
#
# **1.** The density of the gap $g$ is divided by $g$. It was positive at zero, so now its integral
# diverges there. The target is improper, and a chain would drift toward a tie for ever.

# %%
print(dropping("cuts").improper)

# %% [markdown]
# **2.** The density is divided by $L_{11}^3$, and each power of $L_{11}$ is one degree of freedom.
# So it is chi-squared with $\nu - 3$, and the mean should fall from 10 to 7.

# %%
print(means("covariance", "covariance[0, 0]"))
