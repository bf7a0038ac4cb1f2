"""One cold run of one sampler on one model. Prints a line of JSON for `benchmarks.sampling`."""

import json
import resource
import sys
import time

import jax
import numpy as np
import numpyro
from arviz_stats.base import array_stats
from numpyro import handlers
from numpyro.infer import init_to_feasible


def main(name, sampler, seed, database, precision, checkout):
    sys.path.insert(0, checkout if sampler == "beside" else ".")
    import reparam  # noqa: F401

    sys.path.pop(0)
    from benchmarks.posteriors import exact_moments, largest_error
    from benchmarks.samplers import CHAINS, MODELS, SAMPLERS

    jax.config.update("jax_enable_x64", precision == "64")
    if sampler not in ("reparam", "beside"):
        # Gives NumPyro both cores and one compilation, which its default of one device does not.
        numpyro.set_host_device_count(CHAINS)
    posterior = MODELS[name](database or None)
    start = time.perf_counter()
    run = SAMPLERS[sampler][0](name, posterior, int(seed))
    seconds = time.perf_counter() - start
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6

    feasible = handlers.substitute(
        handlers.seed(posterior.model, 0), substitute_fn=init_to_feasible
    )
    sites = handlers.trace(feasible).get_trace(**posterior.kwargs)
    own = [n for n, site in sites.items() if site["type"] == "sample" and not site["is_observed"]]
    x = np.concatenate([run.draws[n].reshape(*run.draws[n].shape[:2], -1) for n in own], -1)
    x = np.moveaxis(x[..., x.std((0, 1)) > 0], -1, 0).astype(float)
    result = {
        "model": name, "sampler": sampler, "seed": int(seed), "precision": precision,
        "seconds": seconds, "memory": memory,
        "ess": float(np.nan_to_num(array_stats.ess(x)).min()), "r_hat": float(array_stats.rhat(x).max()),
        "gradients": int(run.gradients), "warmup_gradients": int(run.warmup_gradients),
        "divergences": int(run.divergences), "healthy": run.healthy,
        "error": largest_error(run.draws, exact_moments(name, posterior, database)),
    }  # fmt: skip
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
