"""`reparam.nuts` on a large hierarchy. Run it once per size, since peak memory is per process."""

import argparse
import resource
import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from arviz_stats.base import array_stats

import reparam
from benchmarks.posteriors import Posterior, radon


def simulated(count):
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(count), rng.integers(1, 8, count))

    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        scale = numpyro.sample("scale", dist.HalfNormal(1).expand([2]).to_event())
        with numpyro.plate("group", count):
            effect = numpyro.sample("effect", dist.Normal(mu, scale[0]))
        numpyro.sample("y", dist.Normal(effect[group], scale[1]), obs=y)

    return Posterior(model, {"y": rng.normal(rng.normal(1, 0.5, count)[group], 1)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", help="a number of groups, or radon_all")
    parser.add_argument("--posteriordb")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    size = options.size
    model, kwargs, _ = (
        radon(options.posteriordb, size) if size == "radon_all" else simulated(int(size))
    )
    start = time.perf_counter()
    tree = reparam.nuts(jax.random.key(0), model, model_kwargs=kwargs, progress_bar=False)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    kept = int(tree["sample_stats"]["n_steps"].sum())
    sites = [array.values.reshape(4, 1000, -1)[..., :1000] for array in tree["posterior"].values()]
    ess = min(array_stats.ess(np.moveaxis(x, -1, 0)).min() for x in sites)
    print(
        f"{size}: {seconds:.0f} s, {1e6 * seconds / (kept + tree.attrs['warmup_gradients']):.0f} us per "
        f"gradient with all overheads, peak {peak / 1024:.0f} MB, {1000 * ess / kept:.0f} ESS per 1,000 "
        f"gradients. {tree.attrs['verdict']}"
    )


if __name__ == "__main__":
    main()
