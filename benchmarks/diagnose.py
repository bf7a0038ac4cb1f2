"""What `diagnose` finds in a run of default NUTS, how long it takes, and what its spec gains."""

import argparse
import time

import jax
import numpy as np
import numpyro
from arviz_stats.base import array_stats
from numpyro.infer import MCMC, NUTS

import reparam
from benchmarks.posteriors import POSTERIORS
from benchmarks.troubled import CAUSES, TROUBLED

MODELS = POSTERIORS | TROUBLED


def run(model, kwargs, seed):
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, num_chains=4, progress_bar=False)
    mcmc.run(jax.random.key(seed), extra_fields=("num_steps",), **kwargs)
    return jax.block_until_ready(mcmc.get_samples()) and mcmc


def efficiency(mcmc, names):
    """The least bulk ESS among these sites, for 1,000 gradients."""
    x = np.concatenate([mcmc.get_samples(True)[n].reshape(4, 1000, -1) for n in names], -1)
    ess = np.nan_to_num(array_stats.ess(np.moveaxis(x[..., x.std((0, 1)) > 0], -1, 0))).min()
    return 1000 * ess / mcmc.get_extra_fields()["num_steps"].sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", help="a clone of posteriordb")
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    numpyro.enable_x64()
    numpyro.set_host_device_count(4)
    print("model, healthy, known cause, leading finding, seconds, ESS before and after, gain")
    for name in options.models:
        model, kwargs, _ = MODELS[name](options.posteriordb)
        mcmc, start = run(model, kwargs, options.seed), time.perf_counter()
        report = reparam.diagnose(mcmc)
        seconds, names = time.perf_counter() - start, list(mcmc.last_state.z)
        found = [(f.kind, *f.sites) for f in report.findings[:1]]
        row = [
            name,
            "unhealthy" not in report.verdict,
            CAUSES.get(name, ""),
            found,
            f"{seconds:.1f}",
        ]
        if report.spec:
            after = run(reparam.apply(model, report.spec), kwargs, options.seed)
            rates = [efficiency(own, names) for own in (mcmc, after)]
            row += [f"{x:.3g}" for x in (*rates, rates[1] / rates[0])]
        print(*row, sep=", ", flush=True)


if __name__ == "__main__":
    main()
