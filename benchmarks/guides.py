"""AutoFlow beside NumPyro's flow guides, at equal steps, particles and step size."""

import argparse
import time

import jax
import numpy as np
import numpyro
from arviz_stats.base import array_stats
from numpyro.infer import SVI, Trace_ELBO, autoguide

import reparam
from benchmarks.posteriors import POSTERIORS

GUIDES = {
    "AutoFlow": reparam.AutoFlow,
    "IAF": autoguide.AutoIAFNormal,
    "BNAF": autoguide.AutoBNAFNormal,
}


def measure(posterior, make_guide, options, seed):
    model, kwargs = posterior.model, posterior.kwargs
    guide = make_guide(model)
    svi = SVI(model, guide, numpyro.optim.Adam(options.rate), Trace_ELBO(options.particles))
    start = time.perf_counter()
    result = svi.run(
        jax.random.key(seed), options.steps, progress_bar=False, stable_update=True, **kwargs
    )
    jax.block_until_ready(result)
    seconds = time.perf_counter() - start
    log_ratio = jax.jit(
        jax.vmap(lambda key: -Trace_ELBO().loss(key, result.params, model, guide, **kwargs))
    )
    log_ratios = np.asarray(log_ratio(jax.random.split(jax.random.key(100 + seed), 10_000)))
    return log_ratios.mean(), float(array_stats.psislw(-log_ratios)[1]), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb")
    parser.add_argument(
        "--models", nargs="+", default=["funnel", "eight_schools", "seeds", "ridge"]
    )
    parser.add_argument("--guides", nargs="+", default=list(GUIDES))
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--particles", type=int, default=8)
    parser.add_argument("--rate", type=float, default=0.003)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(f"{'model':15}{'guide':10}{'ELBO':>10}{'Pareto k':>10}{'seconds':>9}")
    for name in options.models:
        posterior = POSTERIORS[name](options.posteriordb)
        for label in options.guides:
            runs = [
                measure(posterior, GUIDES[label], options, seed) for seed in range(options.seeds)
            ]
            elbo, k, seconds = np.mean(runs, 0)
            print(f"{name:15}{label:10}{elbo:10.3f}{k:10.2f}{seconds:9.1f}")


if __name__ == "__main__":
    main()
