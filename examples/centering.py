# %% [markdown]
# # Centered or not, as the data grow
#
# Non-centering cures the funnel in a prior. Data can make it the wrong choice. Let an effect have
# the prior Normal(0, $\tau$), and an estimate $y$ with the precision $k$. Given $\tau$, its
# posterior is normal, with
#
# $$m = \frac{k \tau^2}{1 + k \tau^2}\,y, \qquad s = \frac{\tau}{\sqrt{1 + k \tau^2}}.$$
#
# A sampler wants a coordinate whose place and spread do not depend on $\tau$.
#
# - With weak data, $m \approx 0$ and $s \approx \tau$. So divide by $\tau$: non-center.
# - With strong data, $m \approx y$ and $s \approx 1/\sqrt k$. The effect is free of $\tau$ already,
#   and dividing by $\tau$ would tie the two together.
# - `Shrinkage` subtracts $m$ and divides by $s$, whatever the data are.
#
# The experiment has 20 groups and a true $\tau$ of 1. Each group's estimate is a mean of $n$ rows
# with a noise of 5.

# %% Effective draws per gradient against the rows in a group, for three coordinates
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

import reparam


def model(y, error):
    tau = numpyro.sample("tau", dist.HalfNormal(2))
    with numpyro.plate("group", len(y)):
        effect = numpyro.sample("effect", dist.Normal(0, tau))
        numpyro.sample("y", dist.Normal(effect, error), obs=y)


@jax.jit(static_argnums=0)
def sample(form, y, error):
    spec = {
        "centered": {},
        "non-centered": {"effect": "non_centered"},
        "Shrinkage": {"effect": reparam.Shrinkage(estimate=y, precision=error**-2)},
    }[form]
    mcmc = MCMC(
        NUTS(reparam.apply(model, spec)), num_warmup=1000, num_samples=8000, progress_bar=False
    )
    mcmc.run(jax.random.key(0), y, error, extra_fields=("num_steps",))
    return mcmc.get_samples()["tau"], mcmc.get_extra_fields()["num_steps"].sum()


def efficiency(form, rows):
    """Effective draws of log tau for 1,000 gradients."""
    error = 5 / np.sqrt(rows * np.ones(20))
    y = np.hypot(1, error) * dist.Normal().icdf((np.arange(20) * 7 % 20 + 0.5) / 20)
    tau, gradients = sample(form, y, error)
    return 1000 * effective_sample_size(np.log(tau)[None]) / gradients


rows, forms = [1, 5, 25, 100, 500, 2500], ("centered", "non-centered", "Shrinkage")
results = {form: [efficiency(form, n) for n in rows] for form in forms}
figure, axis = plt.subplots(figsize=(7, 4), layout="constrained")
for (form, values), style in zip(results.items(), ("o--", "s-.", "^-")):
    axis.loglog(rows, values, style, label=form)
axis.axvline(25, color="0.6", linestyle=":", label=r"$k\tau^2 = 1$")
axis.set(xlabel="rows in each group", ylabel=r"ESS of $\log\tau$ per 1,000 gradients")
axis.legend()
figure.savefig("centering.png")

# %% [markdown]
# Each fixed choice is many times slower than the other at its wrong end. What decides is the data
# in each group beside the spread between groups, $k\tau^2$, and never the size of the whole data
# set. `Shrinkage` is about as good as the better of the two, or better, throughout. `reparam.nuts`
# estimates $y$ and $k$ for each element during warm-up, and `reparam.diagnose` finds them from a
# failed run.
#
# ## Exercises
#
# 1. Give half the groups one row, and the other half 2,500. Which of the three forms wins?
# 2. Why is the centered form still poor at 25 rows, where $k\tau^2 = 1$?
#
# ## Solutions
#
# **1.** `Shrinkage`, since it treats each group by its own data. Of the other two, centering wins:
# the ten well-measured groups keep $\tau$ away from zero, so there is no neck for the weak ones to
# fall into. Non-centering ties each well-measured group's coordinate to $\tau$.

# %%
unequal = {form: efficiency(form, np.repeat([1, 2500], 10)) for form in forms}
print(*(f"{form} {value:.1f}" for form, value in unequal.items()), sep=", ")

# %% [markdown]
# **2.** The rule holds at each value of $\tau$, and the sampler must visit them all. With 25 rows
# the data cannot rule out a $\tau$ near zero, where they are weak beside the prior, and there the
# funnel is back.

# %%
y = np.sqrt(2) * dist.Normal().icdf((np.arange(20) + 0.5) / 20)
tau = sample("Shrinkage", y, np.ones(20))[0]
print(f"{(tau < 0.5).mean():.0%} of the posterior has tau below 0.5")
