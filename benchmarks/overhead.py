"""What `apply` costs: to import, and as models grow."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.nn import sigmoid
from numpyro.infer.util import potential_energy

import reparam
from benchmarks.timing import once, race
from benchmarks.transforms import gradient

JOINT = reparam.Joint(
    lambda a, b: (jnp.log(a / b), jnp.log(a + b)),
    lambda u, v: (jnp.exp(v) * sigmoid(u), jnp.exp(v) * sigmoid(-u)),
    names=("u", "v"),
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
    import_time()
    for count in (50, 500):
        tracing(count)
    for size in (10**5, 10**6):
        growth(size)
