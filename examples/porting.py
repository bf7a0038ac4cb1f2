# %% [markdown]
# # Porting from BUGS and Stan
#
# BUGS writes a normal with its precision: `dnorm(0, tau)` is `Normal(0, tau ** -0.5)`. Keep the
# prior on `tau` as it stands. Computing a scale from it needs no Jacobian, since no density is
# stated on the scale.
#
# A Stan model may instead declare the scale, and state the prior on the precision:
#
# ```stan
# parameters { real<lower=0> s; }
# transformed parameters {
#   real tau = s^-2;
#   jacobian += log(2) - 3 * log(s);
# }
# model {
#   tau ~ gamma(3, 2);
#   y ~ normal(0, s);
# }
# ```
#
# Here the density is of $\tau$ and the sampler moves $s$, so the target needs
# $\log|d\tau/ds| = \log 2 - 3 \log s$. Stan and NumPyro both add the Jacobian of the bound on $s$
# themselves. This port takes any multiple of the term, so that we can get it wrong.

# %%
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

import reparam

key, y = jax.random.key(0), np.array([0.6, -1.1, 0.3])


def from_stan(multiple):
    s = numpyro.sample("s", dist.ImproperUniform(constraints.positive, (), ()))
    numpyro.sample("tau", dist.Gamma(3, 2), obs=s**-2)
    numpyro.factor("jacobian", multiple * (jnp.log(2) - 3 * jnp.log(s)))
    numpyro.sample("y", dist.Normal(0, s), obs=y)


for multiple in (1, 2, -1, 0):
    report = reparam.audit(key, from_stan, model_args=(multiple,))
    print(f"{multiple:2} times the term: {report.status}", *(f.kind for f in report.findings))

# %% [markdown]
# Each multiple adds 3/2 to the posterior's shape. The mean of $\tau$ is 1.590 with the term, 1.060
# without, 2.120 with it doubled, and 0.530 with the wrong sign. `audit` tells these apart by
# setting what the factors supply against what is needed. With no term, the supplied one is level
# where it should follow the diagonal.

# %% The audit of the model with no term
print(report.findings[0].fix)
report.plot().savefig("porting.png")

# %% [markdown]
# ## Exercises
#
# 1. Rewrite the port in $u = \log s$, keeping the same factor. Predict the audit's verdict, and
#    mend the model.
# 2. Write the same posterior, sampled in $s$, with no factor at all.
#
# ## Solutions
#
# **1.** With $u$ unbounded, nobody adds $\log|ds/du| = u$ for us. The whole term is $\log 2 - 2u$,
# and the factor gives $\log 2 - 3u$.


# %%
def in_log_scale(extra):
    u = numpyro.sample("u", dist.ImproperUniform(constraints.real, (), ()))
    numpyro.sample("tau", dist.Gamma(3, 2), obs=jnp.exp(-2 * u))
    numpyro.factor("jacobian", jnp.log(2) - 3 * u + extra * u)
    numpyro.sample("y", dist.Normal(0, jnp.exp(u)), obs=y)


print([reparam.audit(key, in_log_scale, model_args=(extra,)).status for extra in (0, 1)])

# %% [markdown]
# **2.** Write it as BUGS would, and register the transform. At $s = 1$ the term is
# $\log 2 = 0.693$.


# %%
def from_bugs():
    tau = numpyro.sample("tau", dist.Gamma(3, 2))
    numpyro.sample("y", dist.Normal(0, tau**-0.5), obs=y)


print(reparam.explain(from_bugs, {"tau": "precision_to_scale"}, values={"tau": 1.0}))
