"""The mode moves with the coordinates, and the median does not."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import reparam
from reparam import plots

prior = dist.Gamma(3, 2)
model = reparam.apply(lambda: numpyro.sample("x", prior), {"x": "log"})
for space in ("model", "coordinates"):
    mode = reparam.find_map(jax.random.key(0), model, space=space)
    print(f"The mode with space={space!r} is x = {mode['x']:.3f}")

for transform, back in (("log", jnp.exp), ("precision_to_scale", lambda s: s**-2)):
    median = reparam.pushforward(prior, transform).icdf(0.5)
    print(f"The median after {transform} maps back to x = {back(median):.3f}")

plots.mode_and_median(prior, "log").savefig("mode.png")
print("Saved mode.png")
