"""Posteriors from posteriordb as people write them: ODE, HMM, GP, spatial, time series and more."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import logit, logsumexp
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints

from benchmarks.easy import glmm_sites
from benchmarks.posteriors import Posterior, flat, load


def diamonds(database):
    """diamonds-diamonds: a linear regression with strongly correlated coefficients."""

    def model(x, y):
        b = numpyro.sample("b", dist.Normal(0, 1).expand([x.shape[1]]).to_event())
        intercept = numpyro.sample("Intercept", dist.StudentT(3, 8, 10))
        sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
        with numpyro.plate("diamond", len(y)):
            numpyro.sample("y", dist.Normal(intercept + x @ b, sigma), obs=y)

    d = load(database, "diamonds")
    x = d["X"][:, 1:]
    return Posterior(model, {"x": x - x.mean(0), "y": d["Y"]}, "diamonds-diamonds")


def lotka_volterra(database):
    """hudson_lynx_hare-lotka_volterra: an ODE with tightly correlated rates and minor modes."""
    per_year = 4
    h = 1 / per_year

    def model(y):
        guess, spread = jnp.array([1, 0.05, 1, 0.05]), jnp.array([0.5, 0.05, 0.5, 0.05])
        theta = numpyro.sample("theta", dist.TruncatedNormal(guess, spread, low=0.0).to_event())
        z_init = numpyro.sample("z_init", dist.LogNormal(np.log(10), 1).expand([2]).to_event())
        sigma = numpyro.sample("sigma", dist.LogNormal(-1, 1).expand([2]).to_event())

        def growth(log_z):
            hare, lynx = jnp.exp(log_z)
            return jnp.stack([theta[0] - theta[1] * lynx, theta[3] * hare - theta[2]])

        def rk4(log_z, _):
            k1 = growth(log_z)
            k2 = growth(log_z + h / 2 * k1)
            k3 = growth(log_z + h / 2 * k2)
            k4 = growth(log_z + h * k3)
            return log_z + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4), log_z

        _, path = jax.lax.scan(rk4, jnp.log(z_init), length=per_year * (len(y) - 1) + 1)
        numpyro.sample("y", dist.LogNormal(path[::per_year], sigma), obs=y)

    d = load(database, "hudson_lynx_hare")
    y = np.vstack([d["y_init"], d["y"]])
    return Posterior(model, {"y": y}, "hudson_lynx_hare-lotka_volterra")


def hmm_example(database):
    """hmm_example-hmm_example: a marginalized two-state HMM; simplexes and ordered means."""

    def model(y):
        rows = [numpyro.sample(f"theta{k}", dist.Dirichlet(jnp.ones(2))) for k in (1, 2)]
        mu = numpyro.sample("mu", flat(constraints.positive_ordered_vector, (2,)))
        numpyro.factor("mu_prior", dist.Normal(jnp.array([3.0, 10.0]), 1).log_prob(mu).sum())
        log_move = jnp.log(jnp.stack(rows))
        log_emit = dist.Normal(mu, 1).log_prob(y[:, None])

        def forward(log_p, emit):
            return logsumexp(log_p[:, None] + log_move, axis=0) + emit, None

        log_p, _ = jax.lax.scan(forward, log_emit[0], log_emit[1:])
        numpyro.factor("y", logsumexp(log_p))

    return Posterior(model, {"y": load(database, "hmm_example")["y"]}, "hmm_example-hmm_example")


def capture_mh(database):
    """Mh_data-Mh_model: capture-recapture; a funnel of barely informed effects on a curved ridge."""
    d = load(database, "Mh_data")

    def model(y):
        omega = numpyro.sample("omega", dist.Uniform(0, 1))
        mean_p = numpyro.sample("mean_p", dist.Uniform(0, 1))
        sigma = numpyro.sample("sigma", dist.Uniform(0, 5))
        with numpyro.plate("animal", len(y)):
            eps = numpyro.sample("eps", dist.Normal(logit(mean_p), sigma))
            captures = dist.Binomial(int(d["T"]), logits=eps)
            numpyro.sample("y", dist.ZeroInflatedDistribution(captures, gate=1 - omega), obs=y)

    return Posterior(model, {"y": d["y"]})


def prophet(database):
    """rstan_downloads-prophet: a piecewise-linear trend with collinear Laplace slope changes."""
    d = load(database, "rstan_downloads")

    def model(t, hinge, x, y):
        k = numpyro.sample("k", dist.Normal(0, 5))
        m = numpyro.sample("m", dist.Normal(0, 5))
        sigma = numpyro.sample("sigma_obs", dist.HalfNormal(0.5))
        with numpyro.plate("changepoint", hinge.shape[1]):
            delta = numpyro.sample("delta", dist.Laplace(0, float(d["tau"])))
        with numpyro.plate("feature", x.shape[1]):
            beta = numpyro.sample("beta", dist.Normal(0, d["sigmas"].astype(float)))
        with numpyro.plate("day", len(y)):
            numpyro.sample("y", dist.Normal(m + k * t + hinge @ delta + x @ beta, sigma), obs=y)

    hinge = np.maximum(d["t"][:, None] - d["t_change"], 0)
    return Posterior(model, {"t": d["t"], "hinge": hinge, "x": d["X"], "y": d["y"]})


def lsat(database):
    """lsat_data-lsat_model: a Rasch model; one slope scales 1000 weakly informed abilities."""

    def model(y):
        beta = numpyro.sample("beta", dist.HalfNormal(100))
        with numpyro.plate("question", y.shape[1]):
            alpha = numpyro.sample("alpha", dist.Normal(0, 100))
        with numpyro.plate("student", y.shape[0]):
            theta = numpyro.sample("theta", dist.Normal(0, 1))
        numpyro.sample("y", dist.Bernoulli(logits=beta * theta[:, None] - alpha), obs=y)

    d = load(database, "lsat_data")
    return Posterior(model, {"y": np.repeat(d["response"], np.diff(d["culm"], prepend=0), axis=0)})


def hier_2pl(database):
    """sat-hier_2pl: item response with a correlated, well-informed hierarchy on the items."""

    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, jnp.array([1.0, 5.0])).to_event())
        tau = numpyro.sample("tau", dist.Exponential(0.1).expand([2]).to_event())
        corr = numpyro.sample("L_Omega", dist.LKJCholesky(2, 4.0))
        with numpyro.plate("item", y.shape[0]):
            xi = numpyro.sample("xi", dist.MultivariateNormal(mu, scale_tril=tau[:, None] * corr))
        with numpyro.plate("person", y.shape[1]):
            theta = numpyro.sample("theta", dist.Normal(0, 1))
        numpyro.sample("y", dist.Bernoulli(logits=jnp.exp(xi[:, :1]) * (theta - xi[:, 1:])), obs=y)

    d = load(database, "sat")
    y = np.zeros((d["I"], d["J"]), int)
    y[d["ii"] - 1, d["jj"] - 1] = d["y"]
    return Posterior(model, {"y": y})


def election88(database):
    """election88-election88_full: five crossed effects; funnels and ridges with the intercept."""
    d = load(database, "election88")
    factors = {"a": "age", "b": "edu", "c": "age_edu", "d": "state", "e": "region_full"}

    def model(x, level, y):
        logits = x @ numpyro.sample("beta", dist.Normal(0, 100).expand([5]).to_event())
        for name, factor in factors.items():
            sigma = numpyro.sample(f"sigma_{name}", dist.Uniform(0, 100))
            with numpyro.plate(factor, int(d[f"n_{factor}"])):
                effect = numpyro.sample(name, dist.Normal(0, sigma))
            logits += effect[level[factor]]
        with numpyro.plate("voter", len(y)):
            numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)

    black, female = d["black"], d["female"]
    x = np.column_stack([np.ones(len(black)), black, female, d["v_prev_full"], black * female])
    level = {factor: d[factor] - 1 for factor in factors.values()}
    return Posterior(model, {"x": x, "level": level, "y": d["y"]})


def accel_gp(database):
    """mcycle_gp-accel_gp: two basis-function GPs, non-centered, with data-pinned weights."""

    def gp(suffix, basis, frequency):
        sd = numpyro.sample(f"sdgp_{suffix}", dist.FoldedDistribution(dist.StudentT(3, 0, 36)))
        length = numpyro.sample(f"lscale_{suffix}", dist.InverseGamma(1.124909, 0.0177))
        with numpyro.plate(f"basis_{suffix}", len(frequency)):
            z = numpyro.sample(f"zgp_{suffix}", dist.Normal(0, 1))
        height = sd * jnp.sqrt(jnp.sqrt(2 * jnp.pi) * length)
        return basis @ (height * jnp.exp(-0.25 * (length * frequency) ** 2) * z)

    def model(basis, frequency, basis_sigma, frequency_sigma, y):
        mean = numpyro.sample("Intercept", dist.StudentT(3, -13, 36))
        mean = mean + gp("1", basis, frequency)
        log_sd = numpyro.sample("Intercept_sigma", dist.StudentT(3, 0, 10))
        log_sd = log_sd + gp("sigma_1", basis_sigma, frequency_sigma)
        with numpyro.plate("time", len(y)):
            numpyro.sample("y", dist.Normal(mean, jnp.exp(log_sd)), obs=y)

    d = load(database, "mcycle_gp")
    kwargs = {
        "basis": d["Xgp_1"],
        "frequency": d["slambda_1"][:, 0],
        "basis_sigma": d["Xgp_sigma_1"],
        "frequency_sigma": d["slambda_sigma_1"][:, 0],
        "y": d["Y"],
    }
    return Posterior(model, kwargs, "mcycle_gp-accel_gp")


def uk_seasonal(database):
    """uk_drivers' data with an unbounded level and a dummy seasonal, over the last eight years."""
    d = load(database, "uk_drivers")

    def model(x, w, y):
        beta = numpyro.sample("beta", dist.Normal(0, 1).expand([2]).to_event())
        sigma = numpyro.sample("sigma", dist.HalfNormal(0.1).expand([3]).to_event())
        start = numpyro.sample("start", dist.Normal(7, 2))
        level = start + numpyro.sample("level", dist.GaussianRandomWalk(sigma[1], len(y)))

        def month(recent, _):
            now = numpyro.sample("seasonal", dist.Normal(-recent.sum(), sigma[0]))
            return jnp.append(recent[1:], now), now

        first = numpyro.sample("first", dist.Normal(0, 0.5).expand([11]).to_event())
        _, rest = scan(month, first, None, length=len(y) - 11)
        mean = level + beta[0] * x + beta[1] * w + jnp.concatenate([first, rest])
        numpyro.sample("y", dist.Normal(mean, sigma[2]), obs=y)

    return Posterior(model, {"x": d["x"][-96:], "w": d["w"][-96:] * 1.0, "y": d["y"][-96:]})


def uk_drivers(database):
    """uk_drivers-state_space_stochastic_level_stochastic_seasonal: funnels along two chains."""
    d = load(database, "uk_drivers")
    middle, reach = d["y"].mean(), 3 * d["y"].std(ddof=1)

    def model(x, w, y):
        beta = numpyro.sample("beta", flat())
        law = numpyro.sample("lambda", flat())
        sigma = numpyro.sample("sigma", flat(constraints.positive_ordered_vector, (3,)))
        numpyro.factor("sigma_prior", dist.StudentT(4, 0, 1).log_prob(sigma).sum())
        band = constraints.interval(middle - reach, middle + reach)
        mu = numpyro.sample("mu", flat(band, (len(y),)))
        numpyro.factor("mu_prior", dist.Normal(mu[:-1], sigma[1]).log_prob(mu[1:]).sum())

        def month(recent, _):
            now = numpyro.sample("seasonal", dist.Normal(-recent.sum(), sigma[0]))
            return jnp.append(recent[1:], now), now

        first = numpyro.sample("seasonal_init", flat(shape=(11,)))
        _, rest = scan(month, first, None, length=len(y) - 11)
        mean = mu + beta * x + law * w + jnp.concatenate([first, rest])
        numpyro.sample("y", dist.Normal(mean, sigma[2]), obs=y)

    return Posterior(model, {"x": d["x"], "w": d["w"].astype(float), "y": d["y"]})


def bym2(database):
    """traffic_accident_nyc-bym2_offset_only: a spatial and an iid field, pinned in their sum."""
    d = load(database, "traffic_accident_nyc")

    def model(left, right, log_exposure, y):
        beta0 = numpyro.sample("beta0", dist.Normal(0, 1))
        sigma = numpyro.sample("sigma", dist.HalfNormal(1))
        rho = numpyro.sample("rho", dist.Beta(0.5, 0.5))
        phi = numpyro.sample("phi", flat(shape=(len(y),)))
        numpyro.factor("icar", -0.5 * jnp.sum((phi[left] - phi[right]) ** 2))
        numpyro.factor("phi_mean", dist.Normal(0, 0.001).log_prob(phi.mean()))
        with numpyro.plate("tract", len(y)):
            theta = numpyro.sample("theta", dist.Normal(0, 1))
            effect = jnp.sqrt(1 - rho) * theta + jnp.sqrt(rho / d["scaling_factor"]) * phi
            numpyro.sample("y", dist.Poisson(jnp.exp(log_exposure + beta0 + sigma * effect)), obs=y)

    edges = {"left": d["node1"] - 1, "right": d["node2"] - 1}
    return Posterior(model, {**edges, "log_exposure": np.log(d["E"]), "y": d["y"]})


def ovarian(database):
    """ovarian-logistic_regression_rhs: a regularized horseshoe; 1536 funnels, 54 observations."""
    d = load(database, "ovarian")
    nu_global, nu_local, slab_df = (float(d[key]) for key in ("nu_global", "nu_local", "slab_df"))

    def half_t(df, scale):
        return dist.FoldedDistribution(dist.StudentT(df, 0, scale))

    def model(x, y):
        beta0 = numpyro.sample("beta0", dist.Normal(0, float(d["scale_icept"])))
        tau = numpyro.sample("tau", half_t(nu_global, 2 * float(d["scale_global"])))
        caux = numpyro.sample("caux", dist.InverseGamma(slab_df / 2, slab_df / 2))
        slab = float(d["slab_scale"]) * jnp.sqrt(caux)
        with numpyro.plate("gene", x.shape[1]):
            scale = tau * numpyro.sample("lambda", half_t(nu_local, 1))
            beta = numpyro.sample("beta", dist.Normal(0, slab * scale / jnp.hypot(slab, scale)))
        with numpyro.plate("patient", len(y)):
            numpyro.sample("y", dist.Bernoulli(logits=beta0 + x @ beta), obs=y)

    return Posterior(model, {"x": d["x"], "y": d["y"]})


REAL = {
    build.__name__: build
    for build in (
        diamonds, lotka_volterra, hmm_example, glmm_sites, capture_mh,
        prophet, lsat, hier_2pl, election88, accel_gp,
        uk_seasonal, uk_drivers, bym2, ovarian,
    )
}  # fmt: skip
