# %% [markdown]
# # Why NUTS diverges
#
# NUTS rolls a ball over the surface $U = -\log p$, in steps of a fixed size $\epsilon$. Each
# leapfrog step gives the momentum half a kick from the gradient, moves, and gives the other half.
# On the true path the energy, $U$ plus half the squared momentum, never changes. NumPyro calls a
# path divergent once it has risen by 1,000.
#
# Across a normal of width $\sigma$ the ball swings from side to side, and leapfrog follows it only
# if $\epsilon < 2\sigma$. With a longer step, each swing overshoots by more than the last. In a
# funnel $\sigma = e^{v/2}$, so any step fails below
#
# $$v = 2 \log(\epsilon / 2).$$

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.util import log_density

import reparam


def funnel():
    v = numpyro.sample("v", dist.Normal(0, 3))
    numpyro.sample("x", dist.Normal(0, jnp.exp(v / 2)))


def leapfrog(model, names, position, momentum, step, count):
    """The positions along a path, and the change in energy. It stops if it diverges."""
    potential = jax.jit(lambda q: -log_density(model, (), {}, dict(zip(names, q)))[0])
    gradient = jax.jit(jax.grad(potential))
    q, p = np.array(position), np.array(momentum)
    path, energy = [q], [potential(q) + p @ p / 2]
    while len(path) <= count and energy[-1] - energy[0] < 1000:
        p = p - step / 2 * gradient(q)
        q = q + step * p
        p = p - step / 2 * gradient(q)
        path.append(q)
        energy.append(potential(q) + p @ p / 2)
    return np.array(path), np.abs(np.array(energy) - energy[0])


# %% [markdown]
# Send the ball down the funnel twice, from the same point, with the same momentum and step. The
# second time it moves $z = x / e^{v/2}$ in place of $x$.

# %% One path before and after non-centering, and its error in energy
step, start = 0.25, {"position": [0.5, 0.0], "momentum": [-0.3, -2.5]}
limit = 2 * np.log(step / 2)
standard = reparam.apply(funnel, {"x": "non_centered"})
before, error_before = leapfrog(funnel, ["x", "v"], **start, step=step, count=30)
after, error_after = leapfrog(standard, ["x_standard", "v"], **start, step=step, count=30)

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 4), layout="constrained")
v = np.linspace(-8.5, 1, 200)
left.plot(*before.T, "o-", color="C1", markersize=3)
left.axhline(limit, color="black", linestyle=":")
left.text(-1.95, limit + 0.15, "the limit")
middle.plot(after[:, 0] * np.exp(after[:, 1] / 2), after[:, 1], "o-", markersize=3)
for axis, title in ((left, "steps in x and v"), (middle, "steps in z and v, drawn as x")):
    axis.fill_betweenx(v, -2 * np.exp(v / 2), 2 * np.exp(v / 2), color="0.88")
    axis.set(title=title, xlabel="x", ylabel="v", xlim=(-2, 2), ylim=(-8.5, 1))
for error, color, label in ((error_before, "C1", "in x"), (error_after, "C0", "in z")):
    right.semilogy(range(1, len(error)), error[1:], "o-", color=color, markersize=3, label=label)
right.axhline(1000, color="black", linestyle=":", label="divergent")
right.set(title="error in energy", xlabel="step")
right.legend()
figure.savefig("leapfrog.png")

# %% [markdown]
# The grey funnel holds 95% of $x$ at each $v$. The first path swings ever faster as the walls close
# in, and once it is below the dotted line it is thrown out. The second goes deeper and comes back,
# with an error that stays small: in $z$ the walls are parallel, so one step suits every depth.
#
# A divergence is therefore a report that there is a region which this step cannot enter. Discarding
# the divergent draws does not bring that region back.
#
# ## Exercises
#
# 1. What share of the mass is below the limit? What step would leave out only 1%?
# 2. Check the rule $\epsilon < 2\sigma$ on a standard normal, with steps of 1.9 and 2.1.
#
# ## Solutions
#
# **1.** The share is the CDF of $v$ at the limit. The 1% quantile of $v$ is -7, which needs
# $\epsilon = 2e^{-3.5}$. So a higher `target_accept_prob`, which shortens the step, does help. But
# halving the step lowers the limit by only 1.4, and doubles the cost of every path.

# %%
needed = 2 * np.exp(dist.Normal(0, 3).icdf(0.01) / 2)
print(f"{dist.Normal(0, 3).cdf(limit):.1%} is out of reach. For 1%, the step is {needed:.3f}.")

# %% [markdown]
# **2.** One step is a linear map of position and momentum, with the determinant 1 and the trace
# $2 - \epsilon^2$. Its eigenvalues stay on the unit circle while the trace is above -2. Past that,
# one of them is larger than 1 in size, and the error grows geometrically.


# %%
def normal():
    numpyro.sample("x", dist.Normal())


for size in (1.9, 2.1):
    path, error = leapfrog(normal, ["x"], [1.0], [0.0], size, count=100)
    print(f"a step of {size}: the error is at most {error.max():.1f} in {len(path) - 1} steps")
