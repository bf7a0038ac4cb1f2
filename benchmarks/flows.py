"""Our flows beside flowjax's, at equal architecture: speed, held-out fit, and growth with size."""

import argparse
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import paramax
from flowjax import flows as peer
from flowjax.bijections import RationalQuadraticSpline
from flowjax.distributions import Normal
from flowjax.train import fit_to_data

from benchmarks.timing import once, race
from reparam import flows
from reparam.flows.training import negative_log_likelihood

KEY = jax.random.key(0)
LAYERS, WIDTH, BINS, BATCH = 8, 50, 8, 256
OURS = {
    "coupling": flows.coupling_flow,
    "spline": flows.spline_flow,
    "autoregressive": flows.autoregressive_flow,
}


def pair(kind, dim, key=KEY):
    """Both libraries' flow: 8 layers, each with one hidden layer of 50 ReLU units."""
    ours = OURS[kind](key, dim, layers=LAYERS, width=WIDTH, depth=1, activation="relu")
    make = peer.masked_autoregressive_flow if kind == "autoregressive" else peer.coupling_flow
    curve = RationalQuadraticSpline(knots=BINS, interval=4) if kind == "spline" else None
    theirs = make(
        key,
        base_dist=Normal(jnp.zeros(dim)),
        transformer=curve,
        flow_layers=LAYERS,
        nn_width=WIDTH,
        nn_depth=1,
    )
    return ours, theirs


def calls(weights, log_prob, x):
    """A log density and an Adam step, compiled the same way for both libraries."""
    adam = optax.adam(1e-3)
    leaves, structure = jax.tree.flatten(weights)

    def density(leaves, x):
        return log_prob(jax.tree.unflatten(structure, leaves), x)

    @jax.jit
    def step(leaves, state, x):
        updates, state = adam.update(jax.grad(lambda w: -density(w, x).mean())(leaves), state)
        return optax.apply_updates(leaves, updates), state

    return partial(jax.jit(density), leaves, x), partial(step, leaves, adam.init(leaves), x)


def speed():
    print("Milliseconds for 256 rows: ours, flowjax, and the ratio")
    for kind in OURS:
        for dim in (2, 64, 1024):
            ours, theirs = pair(kind, dim)
            x = jax.random.normal(KEY, (BATCH, dim))
            frozen = lambda leaf: isinstance(leaf, paramax.NonTrainable)  # noqa: E731
            weights, rest = eqx.partition(theirs, eqx.is_inexact_array, is_leaf=frozen)
            mine = calls(ours, lambda flow, x: flows.FlowDistribution(flow).log_prob(x), x)
            other = calls(
                weights, lambda w, x, rest=rest: paramax.unwrap(eqx.combine(w, rest)).log_prob(x), x
            )
            cells = [1000 * race(*rivals, seconds=1) for rivals in zip(mine, other)]
            text = (
                f"{what} {a:8.2f} {b:8.2f} {b / a:5.2f}x"
                for what, (a, b) in zip(("density", "step"), cells)
            )
            print(f"{kind:15} d={dim:<5}", *text, sep="   ")


def shapes(count, rng):
    noise, angle, side = (
        rng.normal(size=(count, 2)),
        rng.uniform(0, np.pi, count),
        rng.integers(2, size=count),
    )
    sign, spoke = 1 - 2 * side, rng.integers(8, size=count) * np.pi / 4
    yield (
        "moons",
        2 * np.column_stack([sign * (np.cos(angle) - 0.5), sign * (np.sin(angle) - 0.25)])
        + 0.2 * noise,
    )
    yield "banana", np.column_stack([noise[:, 0], noise[:, 0] ** 2 - 1 + 0.3 * noise[:, 1]])
    yield "eight blobs", 2.5 * np.column_stack([np.cos(spoke), np.sin(spoke)]) + 0.25 * noise


def quality():
    print("Mean log-likelihood of 20,000 new points after training on 5,000: ours, flowjax")
    options = {"learning_rate": 3e-3, "batch_size": 128, "max_epochs": 300}
    for name, data in shapes(25_000, np.random.default_rng(0)):
        train, test = jnp.asarray(data[:5000]), jnp.asarray(data[5000:])
        for kind in ("coupling", "spline"):
            ours, theirs = pair(kind, 2)
            ours = flows.fit(KEY, ours, train, patience=20, progress_bar=False, **options).flow
            theirs = fit_to_data(
                KEY, theirs, train, max_patience=20, show_progress=False, **options
            )[0]
            print(
                f"{name:12} {kind:9} {-negative_log_likelihood(ours, test):8.3f} {theirs.log_prob(test).mean():8.3f}"
            )


def growth():
    density = jax.jit(jax.value_and_grad(negative_log_likelihood))
    for dim in (1000, 10_000, 100_000):
        (seconds,) = race(
            partial(density, flows.coupling_flow(KEY, dim), jax.random.normal(KEY, (16, dim))),
            seconds=1,
        )
        print(
            f"coupling, d={dim:<7} density and gradient of 16 rows: {1e6 * seconds / dim:.2f} us per dimension"
        )
    for layers in (2, 64):
        lowered = partial(
            density.lower, flows.spline_flow(KEY, 8, layers=layers), jnp.zeros((16, 8))
        )
        print(
            f"spline, {layers} layers: compiles in {once(lambda lowered=lowered: lowered().compile()):.2f} s"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, quality, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    for name in parser.parse_args().parts:
        parts[name]()
