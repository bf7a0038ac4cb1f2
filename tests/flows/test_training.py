import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from scipy import stats

import reparam
from reparam import ReparamError, flows
from tests.helpers import KEY, assert_mean, close, run_nuts, run_svi

NOISE = np.random.default_rng(0).normal(size=(4000, 2))
BANANA = np.column_stack([NOISE[:, 0], NOISE[:, 0] ** 2 + 0.5 * NOISE[:, 1]])


def banana(x):
    return dist.Normal().log_prob(x[..., 0]) + dist.Normal(x[..., 0] ** 2, 0.5).log_prob(x[..., 1])


def divergence(fit, shift=0.0, scale=1.0):
    test = BANANA[2000:]
    return float(
        (banana(test) - 2 * np.log(scale) - fit.distribution.log_prob(shift + scale * test)).mean()
    )


def test_maximum_likelihood_on_data_of_any_scale():
    fit = flows.fit(KEY, flows.coupling_flow(KEY, 2), 500 + 100 * BANANA[:2000], progress_bar=False)
    assert abs(divergence(fit, 500, 100)) < 0.05
    assert len(fit.train_losses) < 300


@pytest.mark.slow
def test_fisher_divergence():
    draws = BANANA[:500]
    scores = jax.grad(lambda x: banana(x).sum())(draws)
    fit = flows.fit_fisher(
        KEY, flows.coupling_flow(KEY, 2), draws, scores, learning_rate=0.01, progress_bar=False
    )
    assert abs(divergence(fit)) < 0.03


def test_a_nan_does_not_lose_the_best_weights():
    def update(gradient, count, weights=None):
        return jax.tree.map(lambda g: jnp.where(count < 5, -0.05 * g, jnp.nan), gradient), count + 1

    breaks = optax.GradientTransformation(lambda _: 0, update)
    options = {"optimizer": breaks, "batch_size": 900, "max_epochs": 6, "progress_bar": False}
    fit = flows.fit(
        KEY, flows.ElementwiseAffine(2).replace(loc=jnp.ones(2) * 3), BANANA[:1000], **options
    )
    assert np.isnan(fit.held_out_losses[-1])
    assert fit.held_out_losses[-2] < fit.held_out_losses[0]
    assert (np.abs(fit.flow.layers[0].loc) < 3).all()


def test_only_flow_layers_are_trained():
    stack = reparam.Stack("precision_to_scale", "log", flows.ElementwiseAffine(1))
    fit = flows.fit(KEY, stack, np.exp(3 + NOISE[:, 0]), progress_bar=False)
    assert fit.flow.layers[0].exponent == -0.5
    close(
        fit.distribution.log_prob(jnp.array([20.0])),
        stats.lognorm.logpdf(20, 1, scale=np.exp(3)),
        0.02,
    )
    assert fit.distribution.log_prob(jnp.array([-1.0])) == -np.inf


@pytest.mark.parametrize(
    ("data", "message"), [(np.ones((9, 3)), "shape"), (np.array([[1, 2], [np.nan, 0]]), "row 1")]
)
def test_bad_data(data, message):
    with pytest.raises(ReparamError, match=message):
        flows.fit(KEY, flows.ElementwiseAffine(2), data)


def test_a_flow_as_a_prior():
    prior = flows.FlowDistribution(flows.ElementwiseAffine(1).replace(loc=jnp.array([4.0])))

    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("x", prior)), obs=0.0)

    assert_mean(run_nuts(model).get_samples()["x"][:, 0], 2.0)


@pytest.mark.parametrize("guide", [lambda model: lambda: None, reparam.AutoFlow])
def test_weights_learned_inside_a_model(guide):
    flow = flows.ElementwiseAffine(2)

    def model():
        if guide is reparam.AutoFlow:
            numpyro.sample("unrelated", dist.Normal())
        with numpyro.plate("rows", len(BANANA)):
            numpyro.sample("y", flows.FlowDistribution(flows.param("flow", flow)), obs=BANANA)

    learned = flows.with_weights(
        flow, run_svi(model, guide(model), steps=600, particles=1).params["flow"]
    )
    close((learned.loc, np.exp(learned.log_scale)), (BANANA.mean(0), BANANA.std(0)), 0.01)


def test_a_schedule_serves_as_the_learning_rate():
    def train(rate):
        flow = flows.coupling_flow(KEY, 2, layers=2)
        options = {"max_epochs": 6, "progress_bar": False}
        return flows.fit(KEY, flow, BANANA[:1000], learning_rate=rate, **options).held_out_losses

    # There are seven steps in an epoch.
    constant, stopping = train(0.01), train(optax.piecewise_constant_schedule(0.01, {14: 0.0}))
    close(stopping[:3], constant[:3])
    close(stopping[3:], stopping[2])
    assert constant[-1] < stopping[-1] - 0.01
    with pytest.raises(ReparamError, match="learning_rate"):
        train(-0.01)
