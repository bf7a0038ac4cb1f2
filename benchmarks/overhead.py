"""What `apply` costs: per gradient, to import, and as models grow."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.nn import log_sigmoid, sigmoid
from numpyro.distributions import constraints
from numpyro.infer.util import potential_energy

import reparam
from benchmarks.timing import once, race

# For each transform: the prior, the new support, the way back, and the log-determinant.
BY_HAND = {
    "log": (dist.Gamma(3.0, 2.0), constraints.real, jnp.exp, lambda u: u),
    "logit": (
        dist.Beta(2.0, 5.0),
        constraints.real,
        sigmoid,
        lambda u: log_sigmoid(u) + log_sigmoid(-u),
    ),
    "precision_to_scale": (
        dist.Gamma(3.0, 2.0),
        constraints.positive,
        lambda s: s**-2,
        lambda s: jnp.log(2) - 3 * jnp.log(s),
    ),
    "non_centered": (
        dist.Normal(1.0, 2.0),
        constraints.real,
        lambda u: 1 + 2 * u,
        lambda u: jnp.log(2.0),
    ),
}
JOINT = reparam.Joint(
    lambda a, b: (jnp.log(a / b), jnp.log(a + b)),
    lambda u, v: (jnp.exp(v) * sigmoid(u), jnp.exp(v) * sigmoid(-u)),
    names=("u", "v"),
)


def gradient(model):
    return jax.jit(jax.value_and_grad(partial(potential_energy, model, (), {})))


def gradient_ratio(transform, size):
    prior, support, back, log_det = BY_HAND[transform]
    rng = np.random.default_rng(0)
    y, point = rng.normal(size=size), {"u": jnp.asarray(rng.normal(size=size))}

    def natural():
        with numpyro.plate("i", size):
            numpyro.sample("y", dist.Normal(numpyro.sample("x", prior)), obs=y)

    def by_hand():
        with numpyro.plate("i", size):
            u = numpyro.sample("u", dist.ImproperUniform(support, (), ()))
            numpyro.factor("prior", prior.log_prob(back(u)) + log_det(u))
            numpyro.sample("y", dist.Normal(back(u)), obs=y)

    applied = reparam.apply(natural, {"x": reparam.Stack(transform, name="u")})
    calls = [partial(gradient(model), point) for model in (applied, by_hand)]
    np.testing.assert_allclose(calls[0]()[0], calls[1]()[0], rtol=1e-3)
    ours, theirs = race(*calls, seconds=1)
    print(
        f"{transform:19} {size:>7,} elements: {1e6 * ours:7.1f} us, {ours / theirs:.2f} times by hand"
    )


def import_time():
    code = "import numpyro, time; t = time.perf_counter(); import reparam; print(time.perf_counter() - t)"
    seconds = np.median(
        [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)]
    )
    print(f"import reparam, after numpyro: {seconds:.2f} s")


def tracing(count):
    def model():
        for i in range(count):
            numpyro.sample(f"x{i}", dist.Gamma(3.0, 2.0))

    applied = reparam.apply(model, {f"x{i}": "log" for i in range(count)})
    point = {f"x{i}_log": 0.0 for i in range(count)}
    seconds = min(
        once(lambda: jax.make_jaxpr(partial(potential_energy, applied, (), {}))(point))
        for _ in range(2)
    )
    print(f"tracing {count} sites: {1000 * seconds / count:.1f} ms per site")


def growth(size):
    def model():
        with numpyro.plate("i", size):
            numpyro.sample("a", dist.Gamma(2.0, 1.0))
            numpyro.sample("b", dist.Gamma(3.0, 1.0))

    own = {site: reparam.Bijection(jnp.log, jnp.exp, name=name) for site, name in zip("ab", "uv")}
    point = dict.fromkeys("uv", jnp.zeros(size))
    for name, spec in (("Bijection", own), ("Joint", {("a", "b"): JOINT})):
        compiled = gradient(reparam.apply(model, spec)).lower(point).compile()
        (seconds,) = race(partial(compiled, point), seconds=1)
        memory = compiled.memory_analysis().temp_size_in_bytes
        print(
            f"{name:9} {size:>9,} elements: {1e9 * seconds / size:5.1f} ns and {memory / size:3.0f} bytes each"
        )


if __name__ == "__main__":
    for transform in BY_HAND:
        for size in (10, 100_000):
            gradient_ratio(transform, size)
    import_time()
    for count in (50, 500):
        tracing(count)
    for size in (10**5, 10**6):
        growth(size)
