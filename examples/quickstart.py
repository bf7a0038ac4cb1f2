"""Eight schools, with and without the Jacobian. The data are from Rubin (1981)."""

import arviz_plots
import arviz_stats
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import reparam

effects = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def model():
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    precision = numpyro.sample("precision", dist.Gamma(2, 50))
    scale = numpyro.deterministic("scale", precision**-0.5)
    with numpyro.plate("school", 8):
        theta = numpyro.sample("theta", dist.Normal(mu, scale))
        numpyro.sample("y", dist.Normal(theta, errors), obs=effects)


def run_nuts(model):
    kernel = NUTS(model, target_accept_prob=0.95)
    mcmc = MCMC(kernel, num_warmup=1000, num_samples=3000, num_chains=4, chain_method="vectorized")
    mcmc.run(jax.random.key(0))
    return reparam.to_arviz(mcmc)


def run_svi(model):
    guide = AutoNormal(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.005), Trace_ELBO(16))
    return reparam.to_arviz(svi.run(jax.random.key(0), 3000), guide, num_chains=4, num_samples=3000)


spec = {"precision": "precision_to_scale", "theta": "non_centered"}
right = reparam.apply(model, spec)
wrong = reparam.apply(model, spec, jacobian={"precision": False})
print(reparam.explain(right), end="\n\n")

runs = {
    "NUTS, with the Jacobian": run_nuts(right),
    "NUTS, without it": run_nuts(wrong),
    "AutoNormal, with the Jacobian": run_svi(right),
}
for name, tree in runs.items():
    print(f"\n{name}")
    if "sample_stats" in tree.children:
        print(f"{int(tree.sample_stats['diverging'].sum())} divergences")
    kind = "all" if name.startswith("NUTS") else "stats"
    print(arviz_stats.summary(tree, var_names=["mu", "scale"], kind=kind, round_to=3).to_string())
print("\nBy quadrature, the mean of the scale is 5.420 with the Jacobian and 8.248 without it.")

plot = arviz_plots.plot_dist(
    runs,
    var_names=["mu", "scale"],
    kind="kde",
    aes={"color": ["model"], "linestyle": ["model"]},
    color=["#0072B2", "#D55E00", "#009E73"],
    linestyle=["-", "--", ":"],
    visuals={"credible_interval": False, "point_estimate": False, "point_estimate_text": False},
    figure_kwargs={"figsize": (9, 3.6), "layout": "constrained"},
)
plot.get_target("scale", {}).set_xlim(0, 25)
plot.add_legend("model", title="", loc="outside lower center", ncols=3, frameon=False)
plot.savefig("quickstart.png")
print("Saved quickstart.png")
