import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints, transforms
from scipy import special, stats

import reparam
from reparam import Bijection, ReparamError, check_transform
from tests.helpers import close, logp, one_site

BUILT_IN = [
    (reparam.Log(), np.log),
    (reparam.Exp(), np.exp),
    (reparam.Logit(), lambda x: np.log(x / (1 - x))),
    (reparam.Logit(-1.0, 3.0), lambda x: np.log((x + 1) / (3 - x))),
    (reparam.Softplus(), lambda x: np.log(np.expm1(x))),
    (reparam.PrecisionToScale(), lambda x: x**-0.5),
    (reparam.VarianceToScale(), np.sqrt),
    (reparam.Power(3), lambda x: x**3),
    (reparam.Affine(1, -2), lambda x: 1 - 2 * x),
    (reparam.Stack(["precision_to_scale", "log"]), lambda x: -np.log(x) / 2),
    (reparam.Probit(-1.0, 3.0), lambda x: stats.norm.ppf((x + 1) / 4)),
    (reparam.BoxCox(0.3), lambda x: special.boxcox(x, 0.3)),
    (reparam.BoxCox([-1.0, 0.0, 1e-7]), lambda x: special.boxcox(x, [-1.0, 0.0, 1e-7])),
    (Bijection(jnp.sinh, jnp.arcsinh), np.sinh),
    (Bijection(lambda x: -x - x**3), lambda x: -x - x**3),
]


@pytest.mark.parametrize(("transform", "formula"), BUILT_IN)
def test_built_ins(transform, formula, tolerance):
    x = np.array([0.01, 0.4, 0.9])
    assert isinstance(transform, transforms.Transform)
    y, log_det = jax.jit(lambda t: t.forward_and_log_det(jnp.asarray(x)))(transform)
    close(y, formula(x), tolerance)
    close(log_det, np.log(np.abs(jnp.diag(jax.jacfwd(transform)(x)))), tolerance)
    close(transform.inverse_and_log_det(y), (x, -log_det), tolerance)
    close(transform.inv.log_abs_det_jacobian(y, x), -log_det, tolerance)
    check_transform(transform)
    with pytest.raises(dataclasses.FrozenInstanceError):
        transform.name = "other"


@pytest.mark.parametrize("transform", [t for t, _ in BUILT_IN[:-2]], ids=repr)
def test_pickle(transform):
    assert pickle.loads(pickle.dumps(transform)) == transform


class Cube(reparam.Transform):
    power: float = 3.0
    error: float = 0.0
    domain = codomain = constraints.positive

    def forward_and_log_det(self, x):
        return x**self.power, jnp.log(self.power * x ** (self.power - 1)) + self.error

    def inverse_and_log_det(self, y):
        x = y ** (1 / self.power)
        return x, -self.forward_and_log_det(x)[1]


VECTOR = {"domain": constraints.real_vector, "codomain": constraints.real_vector}
PROJECTION = [[1.0, 1, 0], [1, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    "transform",
    [
        Cube(),
        Bijection(jnp.tanh, jnp.arctanh),
        Bijection(lambda x: x**3, jnp.cbrt),
        Bijection(lambda x: x + jnp.sin(x) / 2),
        Bijection(lambda x: x / (1 + x), domain=constraints.positive),
        Bijection(lambda x: jax.nn.sigmoid(x - 1e3), lambda y: 1e3 + jnp.log(y / (1 - y))),
        Bijection(
            lambda x: x / (1 + x),
            lambda y: y / (1 - y),
            domain=constraints.positive,
            codomain=constraints.unit_interval,
        ),
        Bijection(jnp.cumsum, lambda y: jnp.diff(y, prepend=0.0), **VECTOR),
        Bijection(
            lambda p: jnp.log(p[:-1] / p[-1]),
            lambda y: jax.nn.softmax(jnp.append(y, 0.0)),
            domain=constraints.simplex,
            codomain=constraints.real_vector,
        ),
        transforms.OrderedTransform(),
        transforms.StickBreakingTransform().inv,
    ],
)
def test_sound_transforms_pass(transform, tolerance):
    assert check_transform(transform) is None


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (Cube(error=0.5), "where autodiff gives"),
        (Bijection(jnp.square, jnp.sqrt, codomain=constraints.positive), "not one-to-one"),
        (Bijection(jnp.sin, jnp.arcsin, codomain=constraints.interval(-1, 1)), "not one-to-one"),
        (
            Bijection(
                lambda x: jnp.where(x < 50, x, 100 - x), lambda y: y, codomain=constraints.real
            ),
            "not one-to-one",
        ),
        (Bijection(jnp.exp, jnp.log1p), "outside|round trip"),
        (Bijection(jnp.exp, jnp.log, codomain=constraints.real), "outside the support"),
        (
            Bijection(jnp.cumsum, lambda y: jnp.diff(y, prepend=0.0), codomain=constraints.real),
            "mixes elements",
        ),
        (
            Bijection(lambda x: jnp.array(PROJECTION) @ x, lambda y: y, **VECTOR),
            "collapses a dimension",
        ),
        (Bijection(lambda x: x[:2], lambda y: jnp.append(y, 0.0), **VECTOR), "collapses"),
        (Bijection(lambda x: x.nothing, jnp.exp), "raised AttributeError"),
        (Bijection(np.sinh, np.arcsinh), "jax.numpy"),
        (Bijection(lambda x: x + 2 * jnp.sin(x)), "not one-to-one"),
        (Bijection(lambda x: x + 10, lambda y: y - 10, codomain=constraints.positive), "outside"),
        (
            Bijection(
                lambda x: jnp.exp(x) - 1e3, lambda y: jnp.log(y + 1e3), codomain=constraints.real
            ),
            "never reaches",
        ),
        (
            Bijection(
                lambda p: 2 * p,
                lambda q: q / 2,
                domain=constraints.simplex,
                codomain=constraints.simplex,
            ),
            "outside the support simplex",
        ),
        # Flat near zero, where an ordinary test of its Jacobian would see nothing.
        (
            Bijection(lambda x: x + jnp.exp(x.sum() - 1e4), lambda y: y, codomain=constraints.real),
            "mixes",
        ),
    ],
)
def test_faulty_transforms_are_refused(transform, reason, tolerance):
    with pytest.raises(ReparamError, match=reason):
        check_transform(transform)


def test_a_dense_jacobian_has_a_limit():
    with pytest.raises(ReparamError, match="limited to 1,024"):
        check_transform(Bijection(jnp.flip, jnp.flip, **VECTOR), shape=(100_000,))


def test_registry():
    reparam.register("cube", Cube)
    assert {"cube", "log", "non_centered"} <= set(reparam.registered())
    model = reparam.apply(one_site(dist.Exponential()), {"x": "cube"})
    close(logp(model, x_coordinate=2.0), stats.weibull_min.logpdf(2, 1 / 3))
    with pytest.raises(ReparamError, match="built-in"):
        reparam.register("log", Cube)
    with pytest.raises(ReparamError, match="lambda"):
        reparam.register("other", Cube())


@pytest.mark.parametrize("make", [lambda: reparam.Power(0), lambda: reparam.Affine(1, [1, 0])])
def test_degenerate_parameters(make):
    with pytest.raises(ReparamError, match="not one-to-one"):
        make()


def test_non_centered_after_log():
    model = reparam.apply(one_site(dist.LogNormal(3, 2)), {"x": ["log", "non_centered"]})
    close(logp(model, x_log_standard=0.7), stats.norm.logpdf(0.7))


def test_transforms_are_equal_if_their_parameters_are():
    def build():
        return [
            reparam.Log(), reparam.Log(name="u"), reparam.Exp(), reparam.Log().inv,
            reparam.Power(0.5), reparam.VarianceToScale(), reparam.Affine(0, [1, 2]),
            reparam.Affine(0, [1, 3]), reparam.Stack("log", "exp"), reparam.Unconstrain(),
            Bijection(jnp.exp, jnp.log), Bijection(jnp.sinh, jnp.arcsinh),
        ]  # fmt: skip

    assert np.array_equal([[a == b for a in build()] for b in build()], np.eye(len(build())))
    assert len({*build(), *build()}) == len(build())
