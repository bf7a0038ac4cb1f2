"""One table of every layer and stack, with weights that are far from the identity."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reparam
from reparam import ReparamError, flows
from reparam.flows.direct import LowRank
from reparam.flows.layer import pull_back
from tests.helpers import KEY, close, perturbed

SMALL = {"width": 8}
LAYERS = {
    "affine": flows.ElementwiseAffine,
    "triangular": flows.TriangularLinear,
    "tails": flows.HeavyTails,
    "permutation": lambda d: flows.Permutation(np.roll(np.arange(d), 1)),
    "householder": lambda d: flows.Householder(KEY, d, pairs=2),
    "radial": flows.RadialRotation,
    "affine coupling": lambda d: flows.AffineCoupling(KEY, d, depth=2, **SMALL),
    "spline coupling": lambda d: flows.SplineCoupling(KEY, d, **SMALL),
    "autoregressive": lambda d: flows.MaskedAutoregressive(KEY, d, depth=2, **SMALL),
    "inverse autoregressive": lambda d: flows.MaskedAutoregressive(
        KEY, d, fast="inverse", bins=4, **SMALL
    ),
    "coupling flow": lambda d: flows.coupling_flow(KEY, d, layers=3, **SMALL),
    "spline flow": lambda d: flows.spline_flow(KEY, d, layers=3, **SMALL),
    "autoregressive flow": lambda d: flows.autoregressive_flow(KEY, d, layers=3, **SMALL),
}


@pytest.mark.parametrize("name", LAYERS)
def test_against_autodiff(name, tolerance):
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.normal(size=(200, 5)) * np.geomspace(0.1, 15, 200)[:, None])
    start = LAYERS[name](5)
    flow = pickle.loads(pickle.dumps(perturbed(start, 0.1)))

    @jax.jit
    def measure(flow):
        y, log_det = flow.forward_and_log_det(x)
        jacobians = jax.vmap(jax.jacfwd(flow))(x)
        return y, log_det, flow.inverse_and_log_det(y), jacobians, start(x)

    y, log_det, (back, inverse_log_det), jacobians, untouched = measure(flow)
    assert y.dtype == log_det.dtype == x.dtype
    assert np.abs(y - x).max() > 0.1
    # Where a layer is nearly flat, its inverse magnifies rounding.
    gain = np.maximum(1, np.linalg.norm(np.linalg.inv(jacobians), 2, (1, 2)))
    close((back - x) / gain[:, None], 0, tolerance)
    close((inverse_log_det + log_det) / gain, 0, 10 * tolerance)
    close(log_det, np.linalg.slogdet(np.asarray(jacobians, float))[1], 10 * tolerance)
    if name != "permutation":
        close(untouched, x, tolerance)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow
def test_mass_and_gradients(name, x64):
    one, two = (perturbed(LAYERS[name](dim), 0.15) for dim in (1, 2))
    t = np.linspace(-5, 5, 500)
    line, widths = np.sinh(t), np.cosh(t) * (t[1] - t[0])
    plane = np.stack(np.meshgrid(line, line), -1)

    def loss(size):
        flow = jax.tree.map(lambda w: w * size, two)
        x = plane[200:300:9, 200:300:9] * size
        return flows.FlowDistribution(flow).log_prob(x).sum() + flow.inv(x).sum()

    @jax.jit
    def measure():
        densities = (
            jnp.exp(flows.FlowDistribution(f).log_prob(x))
            for f, x in ((one, line[:, None]), (two, plane))
        )
        return *densities, jax.vmap(jax.value_and_grad(loss))(1 + jnp.array([-1e-6, 0, 1e-6]))

    on_line, on_plane, (values, slopes) = measure()
    close((on_line @ widths, widths @ on_plane @ widths), 1, 2e-3)
    close(slopes[1], (values[2] - values[0]) / 2e-6, 1e-5)


def test_the_ledger_adds_up():
    flow = reparam.Stack(
        "log",
        perturbed(flows.coupling_flow(KEY, 3, layers=3), 0.1),
        flows.RadialRotation(3, twist=1.0),
    )
    x = jnp.array([[0.5, 1.0, 2.0], [3.0, 0.1, 1.0]])
    ledger = flow.ledger(x)
    assert [entry.layer for entry in ledger][1:4] == [
        "ElementwiseAffine",
        "AffineCoupling 1",
        "AffineCoupling 2",
    ]
    y, log_det = flow.forward_and_log_det(x)
    close(ledger[-1].value, y)
    close(sum(entry.log_det for entry in ledger), log_det)


def test_a_stretch_then_a_twist():
    flow = reparam.Stack(reparam.Affine(0, [1.7, 0.4]), flows.RadialRotation(twist=1.5))
    stretch, twist = flow.ledger(np.random.default_rng(0).normal(size=(10, 2)))
    close(stretch.log_det, -0.3857)
    close(twist.log_det, 0)


def test_heavier_tails():
    heavy = flows.HeavyTails(1).replace(log_weight=jnp.log(jnp.array([2.0])))
    close(heavy.inv(jnp.array([100.0])), 2 * 100.0**2, 1e-3)


@pytest.mark.parametrize("dim", [2, 3, 4, 6, 9, 16])
def test_a_coupling_flow_lets_every_element_see_every_other(dim):
    flow = perturbed(flows.coupling_flow(KEY, dim, width=4), 0.2)
    assert (jax.jit(jax.jacfwd(flow))(jnp.ones(dim)) != 0).all()


def test_depth_does_not_grow_the_program():
    shallow, deep = (flows.spline_flow(KEY, 4, layers=n) for n in (2, 64))
    sizes = [len(str(jax.make_jaxpr(flow)(jnp.ones(4))).splitlines()) for flow in (shallow, deep)]
    assert sizes[1] < 1.1 * sizes[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: flows.coupling_flow(KEY, 0),
        lambda: flows.coupling_flow(KEY, 2, activation="rleu"),
        lambda: flows.Permutation([0, 0]),
        lambda: flows.MaskedAutoregressive(KEY, 2, fast="both"),
        lambda: flows.MaskedAutoregressive(KEY, 2, bins=0),
        lambda: flows.FlowDistribution(flows.HeavyTails(2)).log_prob(jnp.ones(3)),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(ReparamError):
        make()


def test_heavy_tails_keep_their_digits_near_zero_and_far_out():
    heavy = flows.HeavyTails(1).replace(log_weight=jnp.log(jnp.array([0.5])))
    x = np.array([1e-20, -1e-6, 0.019, 0.021, -3.0, 1e15])[:, None]
    np.testing.assert_allclose(heavy(x), np.sinh(2 * np.arcsinh(x)), rtol=2e-5)
    assert flows.FlowDistribution(heavy).log_prob(jnp.array([1e30])) == -np.inf


def test_scores_on_the_host_agree_with_autodiff(x64):
    rng = np.random.default_rng(0)
    x, score = 2 * rng.normal(size=(2, 300, 5))
    low_rank = LowRank(5, np.linalg.qr(rng.normal(size=(5, 2)))[0], np.array([1.5, -0.7]))
    others = (perturbed(LAYERS[name](5)) for name in ("affine", "tails", "affine coupling"))
    for layer in (low_rank, *jax.device_get(list(others))):
        for ours, theirs in zip(layer.pull_back(x, score), pull_back(layer, x, score)):
            close(ours, theirs, 1e-9)
