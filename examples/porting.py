"""Porting a BUGS model with precisions, and a Stan model with `jacobian +=`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

import reparam

key, y = jax.random.key(0), np.array([0.6, -1.1, 0.3])


def from_bugs():
    # tau ~ dgamma(3, 2);  y[i] ~ dnorm(0, tau), whose second argument is a precision.
    tau = numpyro.sample("tau", dist.Gamma(3, 2))
    numpyro.sample("y", dist.Normal(0, tau**-0.5), obs=y)


def from_stan(multiple):
    # real<lower=0> s;  real tau = s^-2;  jacobian += log(2) - 3 * log(s);  tau ~ gamma(3, 2);
    s = numpyro.sample("s", dist.ImproperUniform(constraints.positive, (), ()))
    numpyro.sample("tau", dist.Gamma(3, 2), obs=s**-2)
    numpyro.factor("jacobian", multiple * (jnp.log(2) - 3 * jnp.log(s)))
    numpyro.sample("y", dist.Normal(0, s), obs=y)


tree = reparam.nuts(key, reparam.apply(from_bugs, {"tau": "precision_to_scale"}))
mean = float(tree.posterior["tau"].mean())
print(f"The BUGS model, sampled as a scale, gives E[tau] = {mean:.2f}. Exactly, it is 1.59.")

for multiple in (1, 2, -1, 0):
    report = reparam.audit(key, from_stan, model_args=(multiple,))
    print(f"\nThe Stan model with {multiple} times the term:\n{report}")

report.plot().savefig("porting.png")
print("Saved porting.png")
