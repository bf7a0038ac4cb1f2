# %% [markdown]
# # The determinant as area
#
# Near a point, a smooth map of the plane is linear: $f(x + h) \approx f(x) + Jh$. A small square of
# side $\epsilon$ goes to the parallelogram whose sides are $\epsilon$ times the columns of $J$, and
# whose area is $\epsilon^2 |\det J|$. The square keeps its probability, so
#
# $$p_Y(y) = \frac{p_X(x)}{|\det J|}.$$

# %% A square and its image
import sys

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpyro.distributions as dist
from numpyro.distributions import constraints

import reparam
from reparam import plots

plane = {"domain": constraints.real_vector, "codomain": constraints.real_vector}
warp = reparam.Bijection(
    lambda x: jnp.array([x[0], x[1] * jnp.exp(0.3 * x[0]) + 0.4 * jnp.sin(2 * x[0])]),
    lambda y: jnp.array([y[0], (y[1] - 0.4 * jnp.sin(2 * y[0])) * jnp.exp(-0.3 * y[0])]),
    **plane,
)
plots.area(warp, point=(1.2, 0.5), side=0.5).savefig("area.png")

# %% [markdown]
# The area in the title is measured from the outline, with no derivative. It nears $|\det J|$ as the
# square shrinks.
#
# Box-Muller maps two uniforms to the radius $r = \sqrt{-2 \log u_1}$ and the angle $2\pi u_2$. Its
# $|\det J|$ is $2\pi/u_1$, so the density is $u_1/2\pi = e^{-r^2/2}/2\pi$: two independent standard
# normals.


# %%
def box_muller(u):
    angle = 2 * jnp.pi * u[1]
    return jnp.sqrt(-2 * jnp.log(u[0])) * jnp.array([jnp.cos(angle), jnp.sin(angle)])


def back_to_uniforms(z):
    return jnp.array([jnp.exp(-z @ z / 2), jnp.arctan2(z[1], z[0]) / (2 * jnp.pi) % 1])


uniforms, z = dist.Uniform().expand([2]).to_event(), jnp.array([0.3, -1.2])
normals = reparam.pushforward(
    uniforms, reparam.Bijection(box_muller, back_to_uniforms, codomain=constraints.real_vector)
)
print(f"Box-Muller gives the log density {normals.log_prob(z):.4f}.")
print(f"Two standard normals give {dist.Normal().log_prob(z).sum():.4f}.")

# %% [markdown]
# If $\det J = 0$, the square is flattened to a line. All the probability lies on a set of no area,
# there is no density, and `reparam` refuses the map.

# %%
flatten = reparam.Bijection(lambda x: jnp.array([1.0, 2.0]) * x.sum(), lambda y: y, **plane)
try:
    reparam.check_transform(flatten, shape=(2,))
except reparam.ReparamError as error:
    print(error)

# %% [markdown]
# In the explorer you can drag the square, and blend the map in with a slider. Run the script with
# `--explore`, or in a notebook use an interactive backend such as `ipympl`.

# %% The explorer
explorer = plots.WarpExplorer(warp, side=0.5)
explorer.figure.savefig("area_explorer.png")
if "--explore" in sys.argv:
    plt.show()

# %% [markdown]
# ## Exercises
#
# 1. Find $\det J$ of `warp` by hand, and check the first figure's title.
# 2. Explore `reparam.Affine(0, [-1, 1])`, a reflection. What happens to the square halfway along
#    the slider?
#
# ## Solutions
#
# **1.** The first output does not depend on $x_2$, so $J$ is triangular, with the diagonal 1 and
# $e^{0.3 x_1}$. At $x_1 = 1.2$ the determinant is $e^{0.36} = 1.433$.
#
# **2.** The determinant goes from 1 to -1, so it passes through 0, where the square is flattened.
# No smooth path of bijections leads from the identity to a reflection. The sign tells only of
# orientation, which is why a density takes the absolute value.

# %%
mirror = plots.WarpExplorer(reparam.Affine(0, [-1, 1]))
for amount in (0, 0.5, 1):
    mirror.slider.set_val(amount)
    print(f"at {amount}, det J = {mirror.patch.determinant:.0f}")
plt.close(mirror.figure)
