"""One cold run of one sampler on one model. Prints a line of JSON for `benchmarks.sampling`."""

import json
import sys
import time

import jax
import numpy as np
import numpyro
from arviz_stats.base import array_stats
from numpyro import handlers
from numpyro.infer import init_to_feasible

from benchmarks.posteriors import POSTERIORS, reference_moments
from benchmarks.samplers import CHAINS, SAMPLERS


def exact_moments(name, posterior, database):
    """{(site, index, power): (value, its Monte Carlo error)}, where they are known."""
    if name == "funnel":
        return {("v", 0, 1): (0.0, 0.0), ("v", 0, 2): (9.0, 0.0)}
    if name == "ridge":
        x = np.stack(np.meshgrid(*[np.linspace(-8, 8, 3201)] * 2, indexing="ij"))
        y = posterior.kwargs["y"]
        weights = np.exp(-((x**2).sum(0) + len(y) * (x[0] + x[1] ** 2 - y.mean()) ** 2) / 2)
        return {("x", i, p): (np.average(x[i] ** p, weights=weights), 0.0) for i in (0, 1) for p in (1, 2)}
    moments = {}
    for power, statistic in enumerate(("mean_value", "mean_squared_value") if posterior.reference else (), 1):
        for label, moment in reference_moments(database, posterior.reference, statistic).items():
            site, _, index = label.rstrip("]").partition("[")
            moments[site, int(index or 1) - 1, power] = moment
    return moments


def largest_error(draws, moments):
    """The largest distance from a known moment, in Monte Carlo errors."""
    errors = []
    for (site, index, power), (value, error) in moments.items():
        x = np.asarray(draws[site], float).reshape(*draws[site].shape[:2], -1)[..., index] ** power
        errors.append(float(abs(x.mean() - value) / np.hypot(array_stats.mcse(x), error)))
    return max(errors, default=None)


def main(name, sampler, seed, database, precision):
    jax.config.update("jax_enable_x64", precision == "64")
    if sampler != "reparam":
        # Gives NumPyro both cores and one compilation, which its default of one device does not.
        numpyro.set_host_device_count(CHAINS)
    posterior = POSTERIORS[name](database or None)
    start = time.perf_counter()
    run = SAMPLERS[sampler][0](name, posterior, int(seed))
    seconds = time.perf_counter() - start

    feasible = handlers.substitute(handlers.seed(posterior.model, 0), substitute_fn=init_to_feasible)
    sites = handlers.trace(feasible).get_trace(**posterior.kwargs)
    own = [n for n, site in sites.items() if site["type"] == "sample" and not site["is_observed"]]
    x = np.concatenate([run.draws[n].reshape(*run.draws[n].shape[:2], -1) for n in own], -1)
    x = np.moveaxis(x[..., x.std((0, 1)) > 0], -1, 0).astype(float)
    result = {
        "model": name, "sampler": sampler, "seed": int(seed), "seconds": seconds,
        "ess": float(np.nan_to_num(array_stats.ess(x)).min()), "r_hat": float(array_stats.rhat(x).max()),
        "gradients": int(run.gradients), "warmup_gradients": int(run.warmup_gradients),
        "divergences": int(run.divergences),
        "error": largest_error(run.draws, exact_moments(name, posterior, database)),
    }  # fmt: skip
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
