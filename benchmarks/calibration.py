"""`calibrate` beside a loop over `MCMC.run` that does the same fits."""

import argparse
import resource
import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import reparam


@reparam.apply(spec={"rate": "log"})
def model(y):
    numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(3, 1))), obs=y)


def batched(replications):
    start = time.perf_counter()
    options = {"num_replications": replications, "progress_bar": False}
    reparam.calibrate(jax.random.key(0), model, model_args=(np.zeros(5, int),), **options)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"calibrate, {replications} replications: {seconds:.1f} s, peak memory {peak / 1024:.0f} MB"
    )
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replications", type=int, default=300)
    parser.add_argument(
        "--loop", type=int, default=300, help="runs to time; fewer are extrapolated"
    )
    options = parser.parse_args()
    ours = batched(options.replications)
    if not options.loop:
        return
    # One object with jit_model_args is the quickest loop that NumPyro offers.
    mcmc = MCMC(
        NUTS(model),
        num_warmup=200,
        num_samples=315,
        thinning=5,
        progress_bar=False,
        jit_model_args=True,
    )
    rng, times = np.random.default_rng(0), []
    for i in range(options.loop):
        start = time.perf_counter()
        mcmc.run(jax.random.key(i), jax.numpy.asarray(rng.poisson(rng.gamma(3), 5)))
        jax.block_until_ready(mcmc.get_samples())
        times.append(time.perf_counter() - start)
    loop = sum(times) + np.median(times) * (options.replications - options.loop)
    print(f"loop, from {options.loop} runs: {loop:.0f} s, or {loop / ours:.0f} times as long")


if __name__ == "__main__":
    main()
