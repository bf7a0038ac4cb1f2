"""The models whose tuned coordinates are in `tests/data`."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import factor, plate, sample
from numpyro.contrib.control_flow import scan

import reparam


def noisy_groups():
    scale = sample("scale", dist.HalfNormal().expand([2]).to_event())
    with plate("top", 3):
        top = sample("top_effect", dist.Normal(0, scale[0]))
        with plate("bottom", 4):
            effect = sample("effect", dist.Normal(top, scale[1]))
            sample("y", dist.Normal(effect, 1), obs=jnp.arange(12.0).reshape(4, 3) / 3)


@reparam.apply(spec={"rates": "log"})
def every_structure():
    scale, angle = sample("scale", dist.LogNormal(0, 0.4)), sample("angle", dist.VonMises(0.5, 4.0))
    with plate("pair", 2):
        pairs = sample("pairs", dist.MultivariateNormal(angle, scale_tril=scale * jnp.tri(2)))
        rates = sample("rates", dist.Gamma(4, scale))
    walk = sample("walk", dist.GaussianRandomWalk(scale, 3))

    def step(after, y):
        x = sample("x", dist.Normal(after, scale))
        sample("series", dist.Normal(x, 1), obs=y)
        return x, None

    scan(step, 0.0, jnp.arange(3.0), reverse=True)
    field = sample("field", dist.ImproperUniform(dist.constraints.real, (), (9,)))
    factor("smooth", dist.Normal(0, scale).log_prob(jnp.diff(field, prepend=0.0)).sum())
    sample(
        "y", dist.Normal(jnp.concatenate([pairs.ravel(), rates, walk]), 1), obs=np.arange(9.0) / 3
    )


def banana():
    x = sample("x", dist.Normal().expand([2]).to_event())
    sample("y", dist.Normal(x[0] + x[1] ** 2, 0.05), obs=1.0)
