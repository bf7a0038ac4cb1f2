"""`nuts` from a cold start, beside NumPyro's default NUTS or beside another checkout of reparam.

Each run is a new process, in float64, with 4 chains of 1,000 draws. The two sides take turns.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
import warnings

import numpy as np


def posteriors():
    from benchmarks.easy import EASY, LOOPS
    from benchmarks.posteriors import CORE

    return {"easy": EASY, "loops": LOOPS, "core": CORE}


def once(side, name, seed, database):
    """`side` is "numpyro", or the folder that holds the reparam to run."""
    sys.path.insert(0, side)
    import jax
    import numpyro

    import reparam

    sys.path.pop(0)
    numpyro.enable_x64()
    if side == "numpyro":
        numpyro.set_host_device_count(4)
    (build,) = (group[name] for group in posteriors().values() if name in group)
    model, kwargs, _ = build(database or None)

    def run(seed):
        start, key = time.perf_counter(), jax.random.key(seed)
        if side == "numpyro":
            sizes = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
            mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), progress_bar=False, **sizes)
            mcmc.run(key, **kwargs)
            draws, healthy = jax.device_get(mcmc.get_samples(True)), None
        else:
            tree = reparam.nuts(key, model, model_kwargs=kwargs, progress_bar=False)
            draws, healthy = (
                {n: x.values for n, x in tree["posterior"].items()},
                tree.attrs["healthy"],
            )
        return time.perf_counter() - start, draws, healthy

    warnings.simplefilter("ignore")
    seconds, draws, healthy = run(int(seed))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    again = run(int(seed) + 100)[0] if side == "." else None

    from arviz_stats.base import array_stats

    x = np.concatenate([x.reshape(4, 1000, -1) for x in draws.values()], -1)
    ess = array_stats.ess(np.moveaxis(x[..., x.std((0, 1)) > 0], -1, 0)).min()
    print(
        json.dumps(
            {"seconds": seconds, "ess": ess, "healthy": healthy, "memory": memory, "again": again}
        )
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=posteriors())
    parser.add_argument("--posteriordb", default="", help="a clone of posteriordb")
    parser.add_argument("--beside", default="numpyro", help="a checkout of reparam")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    def measure(side, name, seed):
        arguments = ["once", side, name, str(seed), options.posteriordb]
        return json.loads(
            subprocess.check_output([sys.executable, "-m", __spec__.name, *arguments])
        )

    def mean(runs, field):
        return np.exp(np.mean(np.log([run[field] for run in runs])))

    columns = ["Model", "Seconds", "Its rival's", "Ratio of time", "Ratio of ESS per second"]
    print("|", " | ".join([*columns, "Second call", "Peak GB"]), "|\n" + "| --- " * 7 + "|")
    ratios, unhealthy = [], []
    for name in posteriors()[options.group]:
        pairs = [
            [measure(side, name, s) for side in (".", options.beside)] for s in range(options.seeds)
        ]
        ours, theirs = zip(*pairs)
        unhealthy += [name for run in ours if not run["healthy"]]
        share = mean(ours, "seconds") / mean(theirs, "seconds")
        ratios.append((share, mean(ours, "ess") / mean(theirs, "ess") / share))
        cells = [f"{mean(runs, 'seconds'):.1f}" for runs in (ours, theirs)]
        cells += [f"{ratio:.2f}" for ratio in ratios[-1]]
        cells += [f"{mean(ours, 'again'):.1f}", f"{max(run['memory'] for run in ours):.1f}"]
        print("|", " | ".join([name, *cells]), "|", flush=True)
    print("| Geometric mean | | | {:.2f} | {:.2f} | | |".format(*np.exp(np.log(ratios).mean(0))))
    print("Unhealthy runs:", ", ".join(unhealthy) or "none")


if __name__ == "__main__":
    once(*sys.argv[2:]) if sys.argv[1:2] == ["once"] else main()
