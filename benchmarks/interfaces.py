"""Each interface beside the nearest way to do the same in NumPyro. Every time is a new process."""

import argparse
import subprocess
import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from arviz_base import from_numpyro
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import initialize_model

import reparam

SIZES = {"small": (10, 100), "large": (1000, 20_000)}
SPEC = {"precision": "precision_to_scale", "effect": "non_centered"}
KEY, REPLICATIONS = np.zeros(2, np.uint32), 20


def costs(groups, clinic, age, y=None):
    """Gamma costs of treatment, with an effect for each clinic."""
    beta = numpyro.sample("beta", dist.Normal(0, 1).expand([2]).to_event())
    precision = numpyro.sample("precision", dist.Gamma(4, 0.4))
    with numpyro.plate("clinic", groups):
        effect = numpyro.sample("effect", dist.Normal(0, precision**-0.5))
    with numpyro.plate("patient", len(clinic)):
        mean = 900 * jnp.exp(beta[0] + beta[1] * age + effect[clinic])
        numpyro.sample("y", dist.Gamma(2, 2 / mean), obs=y)


def case(size):
    (groups, rows), rng = SIZES[size], np.random.default_rng(0)
    clinic, age = rng.integers(groups, size=rows), rng.normal(0, 0.5, rows)
    y = rng.gamma(2, 450 * np.exp(0.3 * age + rng.normal(0, 0.3, groups)[clinic]))
    return partial(costs, groups, clinic, age), y


def by_hand(model):
    return handlers.reparam(model, {"effect": LocScaleReparam(0)})


def mcmc(kernel, y, chains=1):
    sizes = {"num_warmup": 500, "num_samples": 500, "num_chains": chains}
    run = MCMC(kernel, progress_bar=False, **sizes)
    run.run(KEY, y)
    jax.block_until_ready(run.get_samples())
    return run


def svi(model, guide, y):
    fit = SVI(model, guide(model), numpyro.optim.Adam(0.003), Trace_ELBO())
    return jax.block_until_ready(fit.run(KEY, 3000, y, progress_bar=False).params)


def refits(model, y):
    """As many fits as `calibrate` makes, of the same length, with one compilation."""

    @jax.jit
    def fit(key, y):
        run = MCMC(NUTS(model), num_warmup=200, num_samples=315, progress_bar=False)
        run.run(key, y)
        return run.get_samples()

    data = Predictive(model, num_samples=REPLICATIONS)(KEY)["y"]
    return jax.block_until_ready([fit(KEY, y) for y in data])


def one_gradient(model, y):
    info = initialize_model(KEY, model, model_args=(y,))
    return jax.block_until_ready(jax.jit(jax.grad(info.potential_fn))(info.param_info.z))


def quiet(function, *args, **options):
    return function(KEY, *args, progress_bar=False, **options)


def fitted(model, y):
    return mcmc(NUTS(by_hand(model)), y)


def converted(model, y):
    run = fitted(model, y)
    return run, reparam.to_arviz(run)


# For each: its rival's name, what is made before the clock starts, ours, and the rival.
INTERFACES = {
    "`apply`, NUTS": (
        "`LocScaleReparam`", None,
        lambda m, y, _: mcmc(NUTS(reparam.apply(m, SPEC)), y),
        lambda m, y, _: mcmc(NUTS(by_hand(m)), y),
    ),
    "`apply`, SVI": (
        "`LocScaleReparam`", None,
        lambda m, y, _: svi(reparam.apply(m, SPEC), autoguide.AutoNormal, y),
        lambda m, y, _: svi(by_hand(m), autoguide.AutoNormal, y),
    ),
    "`NUTS`": (
        "NumPyro's `NUTS`", None,
        lambda m, y, _: mcmc(reparam.NUTS(m), y, 4),
        lambda m, y, _: mcmc(NUTS(m), y, 4),
    ),
    "`AutoFlow`": (
        "`AutoIAFNormal`", None,
        lambda m, y, _: svi(m, reparam.AutoFlow, y),
        lambda m, y, _: svi(m, autoguide.AutoIAFNormal, y),
    ),
    "`find_map`": (
        "`AutoDelta`", None,
        lambda m, y, _: reparam.find_map(KEY, by_hand(m), model_args=(y,)),
        lambda m, y, _: svi(by_hand(m), autoguide.AutoDelta, y),
    ),
    "`compare`": (
        "Two runs of NUTS", None,
        lambda m, y, _: quiet(
            reparam.compare, m, {"precision": "log"}, model_args=(y,), num_warmup=500, num_samples=500
        ),
        lambda m, y, _: [mcmc(NUTS(m), y, 4) for _ in range(2)],
    ),
    "`calibrate`": (
        "A compiled loop of fits", None,
        lambda m, y, _: quiet(reparam.calibrate, m, model_args=(y,), num_replications=REPLICATIONS),
        lambda m, y, _: refits(m, y),
    ),
    "`audit`": (
        "Starting and one gradient", None,
        lambda m, y, _: reparam.audit(KEY, m, model_args=(y,)),
        lambda m, y, _: one_gradient(m, y),
    ),
    "`to_arviz`": (
        "`from_numpyro`", fitted,
        lambda m, y, run: reparam.to_arviz(run),
        lambda m, y, run: from_numpyro(run, log_likelihood=True).load(),
    ),
    "`predict`": (
        "`Predictive`", converted,
        lambda m, y, made: reparam.predict(KEY, by_hand(m), made[1]),
        lambda m, y, made: jax.block_until_ready(Predictive(by_hand(m), made[0].get_samples())(KEY)),
    ),
}  # fmt: skip


def once(name, size, side):
    numpyro.set_host_device_count(4)
    _, prepare, *sides = INTERFACES[name]
    model, y = case(size)
    made = prepare and prepare(model, y)
    start = time.perf_counter()
    sides[int(side)](model, y, made)
    print(time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the interfaces' names")
    parser.add_argument("--once", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        return once(*options.once)
    print("| Interface | Beside | Small | Ratio | Large | Ratio |\n" + "| --- " * 6 + "|")
    for name, (rival, *_) in INTERFACES.items():
        if any(part in name for part in options.names or [""]):
            cells = [name, rival]
            for size in SIZES:
                command = [sys.executable, "-m", "benchmarks.interfaces", "--once", name, size]
                ours, theirs = (float(subprocess.check_output([*command, side])) for side in "01")
                cells += [f"{ours:.1f} s", f"{ours / theirs:.2f}"]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
