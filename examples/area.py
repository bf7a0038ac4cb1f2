"""The determinant is the factor by which a small area grows. Pass --explore to drag the square."""

import sys

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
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
figure = plots.area(warp, point=(1.2, 0.5), side=0.5)
print(f"A square of side 0.5: {figure.axes[1].get_title()}")
figure.savefig("area.png")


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

flatten = np.array([[1.0, 1.0], [2.0, 2.0]])
try:
    reparam.check_transform(
        reparam.Bijection(lambda x: flatten @ x, lambda y: y, **plane), shape=(2,)
    )
except reparam.ReparamError as error:
    print(f"A map that flattens the square: {error}")

explorer = plots.WarpExplorer(warp, side=0.5)
explorer.figure.savefig("area_explorer.png")
print("Saved area.png and area_explorer.png")
if "--explore" in sys.argv:
    plt.show()
