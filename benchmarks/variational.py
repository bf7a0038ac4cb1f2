"""`reparam.vi` beside NumPyro's SVI: cold times, verdicts, and errors in the quantiles.

Each fit is a new process. The truth is a long healthy run of `reparam.nuts`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from itertools import product
from pathlib import Path

import jax
import numpy as np
import numpyro
import pandas as pd
from numpyro.infer import SVI, Trace_ELBO, autoguide

import reparam
from benchmarks.posteriors import CORE
from benchmarks.samplers import MODELS

GUIDES = {
    "Normal": autoguide.AutoNormal,
    "MVN": autoguide.AutoMultivariateNormal,
    "IAF": autoguide.AutoIAFNormal,
}
METHODS = ["vi", *(f"{how} {name}" for how in ("SVI", "vi") for name in GUIDES)]
LEVELS = (0.16, 0.5, 0.84)


def latents(tree):
    names = tree["unconstrained_posterior"].data_vars
    return {
        n: tree["posterior"][n].stack(draw_=("chain", "draw")).transpose("draw_", ...).values
        for n in names
    }


def truth(posterior):
    """For each latent, the quantiles and then the standard deviation."""
    options = {"model_kwargs": posterior.kwargs, "progress_bar": False, "pointwise": False}
    tree = reparam.nuts(jax.random.key(99), posterior.model, min_ess=8000, **options)
    assert tree.attrs["healthy"], tree.attrs["verdict"]
    return {n: np.stack([*np.quantile(x, LEVELS, 0), x.std(0)]) for n, x in latents(tree).items()}


def largest_error(draws, known):
    errors = [
        (
            np.abs(np.quantile(draws[name], LEVELS, 0) - x[:3])
            / np.where(x[3] > 1e-12, x[3], np.inf)
        ).max()
        for name, x in known.items()
    ]
    return float(np.nan_to_num(errors, nan=np.inf).max())


def fit(posterior, method, seed):
    how, _, name = method.partition(" ")
    model, kwargs, key = posterior.model, posterior.kwargs, jax.random.key(seed)
    if how == "vi":
        tree = reparam.vi(key, model, GUIDES.get(name), model_kwargs=kwargs, progress_bar=False)
        return latents(tree), {
            n: tree.attrs[n] for n in ("healthy", "pareto_k", "gradients", "verdict")
        }
    guide = GUIDES[name](model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.003 if name == "IAF" else 0.01), Trace_ELBO())
    params = svi.run(key, 5000, progress_bar=False, stable_update=True, **kwargs).params
    jax.block_until_ready(params)
    trained = time.perf_counter()
    draws = guide.sample_posterior(key, params, sample_shape=(4000,), **kwargs)
    # Only the training counts for SVI.
    return draws, {"end": trained}


def once(name, method, seed, database, folder):
    numpyro.enable_x64()
    warnings.simplefilter("ignore")
    posterior, path = MODELS[name](database or None), Path(folder) / f"{name}.npz"
    start = time.perf_counter()
    draws, found = fit(posterior, method, int(seed))
    seconds = found.pop("end", time.perf_counter()) - start
    if not path.exists():
        np.savez(path, **truth(posterior))
    error = largest_error(draws, np.load(path))
    print(json.dumps({"model": name, "method": method, "seconds": seconds, "error": error} | found))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", default="", help="a clone of posteriordb")
    parser.add_argument("--models", nargs="+", default=list(CORE), choices=MODELS)
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--truths", help="a folder in which to keep the long runs' quantiles")
    parser.add_argument("--once", nargs=5, help=argparse.SUPPRESS)
    options, rows = parser.parse_args(), []
    if options.once:
        return once(*options.once)
    with tempfile.TemporaryDirectory() as folder:
        for seed, name, method in product(range(options.seeds), options.models, options.methods):
            arguments = [name, method, str(seed), options.posteriordb, options.truths or folder]
            command = [sys.executable, "-m", "benchmarks.variational", "--once", *arguments]
            run = subprocess.run(command, capture_output=True, text=True)
            print(
                run.stdout or f"{method} failed on {name}: {run.stderr[-300:]}",
                end="",
                file=sys.stderr,
            )
            rows += [json.loads(run.stdout)] if run.stdout else []
    runs = pd.DataFrame(rows)
    for column, summary in (
        ("error", "max"),
        ("seconds", "mean"),
        ("healthy", "mean"),
        ("pareto_k", "mean"),
    ):
        if column in runs:
            table = runs.pivot_table(column, "model", "method", summary, sort=False)
            print(
                f"\n{column}, {summary} over seeds\n{table.to_string(float_format='{:.2f}'.format)}"
            )


if __name__ == "__main__":
    main()
