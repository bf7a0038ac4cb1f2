"""reparam.nuts and its peers. Each takes a posterior and a seed, and draws 4 chains of 1,000."""

from typing import NamedTuple

import jax
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide
from numpyro.infer.reparam import LocScaleReparam, NeuTraReparam
from numpyro.infer.util import initialize_model

import reparam
from benchmarks.posteriors import CORE, POSTERIORS
from benchmarks.real_posteriors import REAL
from benchmarks.structured import LARGE, STRUCTURED

SETS = {"core": CORE, "small": POSTERIORS, "real": REAL, "structured": STRUCTURED, "large": LARGE}
MODELS = POSTERIORS | REAL | STRUCTURED | LARGE
CHAINS, WARMUP, DRAWS, SVI_STEPS = 4, 1000, 1000, 10_000

# The sites that an expert would non-center, and those among them that LocScaleReparam can take.
HIERARCHICAL = {
    "funnel": ["x"], "eight_schools": ["theta"], "radon": ["alpha", "beta"],
    "rats": ["alpha", "beta"], "seeds": ["b"], "irt": ["theta", "a", "b"], "horseshoe": ["beta"],
    "gp_poisson": ["f"], "nested": ["a", "b"], "correlated": ["b"], "volatility": ["h"],
}  # fmt: skip
LOC_SCALE = {
    name: ["theta", "b"] if name == "irt" else sites
    for name, sites in HIERARCHICAL.items()
    if name not in ("gp_poisson", "correlated", "volatility")
}


class Run(NamedTuple):
    draws: dict
    gradients: int
    warmup_gradients: int
    divergences: int
    healthy: bool | None = None


class KeepWarmup(NUTS):
    """Adapts as usual but lets MCMC collect the warm-up, to count its gradients in one run."""

    def init(self, rng_key, num_warmup, *args, **kwargs):
        return super().init(rng_key, WARMUP, *args, **kwargs)


def replayed(model):
    """Without a deterministic site, NumPyro reports draws with the first value of a moving bound."""

    def wrapped(**kwargs):
        model(**kwargs)
        numpyro.deterministic("zero", 0.0)

    return wrapped


def run_numpyro(model, posterior, seed, spent=0, **options):
    mcmc = MCMC(
        KeepWarmup(replayed(model), **options),
        num_warmup=0,
        num_samples=WARMUP + DRAWS,
        num_chains=CHAINS,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(seed), extra_fields=("num_steps",), **posterior.kwargs)
    draws = {n: np.asarray(v)[:, WARMUP:] for n, v in mcmc.get_samples(True).items()}
    steps, diverging = (
        np.asarray(mcmc.get_extra_fields(True)[f]) for f in ("num_steps", "diverging")
    )
    return Run(
        draws, steps[:, WARMUP:].sum(), steps[:, :WARMUP].sum() + spent, diverging[:, WARMUP:].sum()
    )


def fit(model, guide, posterior, seed, rate):
    svi = SVI(model, guide, numpyro.optim.Adam(rate), Trace_ELBO())
    key = jax.random.key(seed)
    return svi.run(
        key, SVI_STEPS, progress_bar=False, stable_update=True, **posterior.kwargs
    ).params


def ours(name, posterior, seed):
    key = jax.random.key(seed)
    tree = reparam.nuts(key, posterior.model, model_kwargs=posterior.kwargs, progress_bar=False)
    return from_tree(tree, tree.attrs["warmup_gradients"])._replace(healthy=tree.attrs["healthy"])


def from_tree(tree, warmup_gradients):
    draws = {name: array.values for name, array in tree["posterior"].items()}
    stats = tree["sample_stats"]
    return Run(
        draws, stats["n_steps"].values.sum(), warmup_gradients, stats["diverging"].values.sum()
    )


def default(name, posterior, seed, **options):
    return run_numpyro(posterior.model, posterior, seed, **options)


def non_centered(name, posterior, seed, **options):
    model = reparam.apply(posterior.model, dict.fromkeys(HIERARCHICAL[name], "non_centered"))
    return run_numpyro(model, posterior, seed, **options)


def vip(name, posterior, seed):
    model = handlers.reparam(posterior.model, {site: LocScaleReparam() for site in LOC_SCALE[name]})
    params = fit(model, autoguide.AutoDiagonalNormal(model), posterior, seed, 0.01)
    return run_numpyro(handlers.substitute(model, params), posterior, seed, SVI_STEPS)


def neutra(name, posterior, seed):
    guide = autoguide.AutoIAFNormal(posterior.model)
    params = fit(posterior.model, guide, posterior, seed, 0.003)
    model = NeuTraReparam(guide, params).reparam(posterior.model)
    return run_numpyro(model, posterior, seed, SVI_STEPS, max_tree_depth=8)


def run_nutpie(name, posterior, seed, adaptation, chains=CHAINS):
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    info = initialize_model(
        jax.random.key(seed), replayed(posterior.model), model_kwargs=posterior.kwargs
    )
    start, unravel = ravel_pytree(info.param_info.z)
    both = jax.jit(jax.value_and_grad(lambda x: -info.potential_fn(unravel(x))))

    def log_density(x):
        value, gradient = both(x)
        return float(value), np.asarray(gradient, float)

    compiled = from_pyfunc(
        start.size,
        lambda: log_density,
        lambda *seeds: lambda x: {"x": np.array(x)},
        [np.dtype(float)],
        [(start.size,)],
        ["x"],
        raw_logp_fn=both,
    )
    tree = nutpie.sample(
        compiled,
        chains=chains,
        draws=DRAWS,
        tune=WARMUP,
        seed=seed + 1,
        progress_bar=False,
        adaptation=adaptation,
    )
    run = from_tree(tree, tree["warmup_sample_stats"]["n_steps"].values.sum())
    constrain = jax.jit(jax.vmap(jax.vmap(lambda x: info.postprocess_fn(unravel(x)))))
    return run._replace(draws=jax.device_get(constrain(run.draws["x"])))


# Each sampler, and the models that it applies to where that is not all.
SAMPLERS = {
    "reparam": (ours, None),
    # Another checkout of reparam.
    "beside": (ours, None),
    "nuts": (default, None),
    "dense": (lambda *run: default(*run, dense_mass=True), None),
    "non_centered": (non_centered, HIERARCHICAL),
    "both": (lambda *run: non_centered(*run, dense_mass=True), HIERARCHICAL),
    "vip": (vip, LOC_SCALE),
    # NeuTraReparam fails on a site in scan.
    "neutra": (neutra, POSTERIORS.keys() - {"volatility"}),
    "nutpie": (lambda *run: run_nutpie(*run, "low_rank"), None),
    # Two chains, since each trains its own flow for minutes.
    "nutpie_flow": (lambda *run: run_nutpie(*run, "flow", chains=2), ("funnel", "ridge")),
}
