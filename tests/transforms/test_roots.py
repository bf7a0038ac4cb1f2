import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import constraints

from reparam import Bijection
from tests.helpers import close

pytestmark = pytest.mark.usefixtures("optimized")
SIZES = 10.0 ** np.arange(-11, 12)


@pytest.mark.parametrize(
    ("fn", "domain", "x"),
    [
        (lambda x: x + x**3, constraints.real, np.concatenate([SIZES, -SIZES, [0]])),
        (lambda x: x**3, constraints.real, np.concatenate([SIZES, -SIZES])),
        (jnp.arcsinh, constraints.real, np.concatenate([SIZES**3, -SIZES])),
        (lambda x: jnp.exp(-x), constraints.real, np.linspace(-80, 80, 20)),
        (lambda x: 1 / x - x, constraints.positive, SIZES),
        (lambda x: jnp.tanh(x - 1e3), constraints.real, np.linspace(998, 1002, 9)),
        (jnp.square, constraints.interval(-5e6, -3e6), np.array([-4.9e6, -3.1e6])),
    ],
)
def test_roots_at_any_scale(fn, domain, x, tolerance):
    found = jax.jit(Bijection(fn, domain=domain).inv)(fn(jnp.asarray(x)))
    np.testing.assert_allclose(found, x, rtol=300 * np.finfo(found.dtype).eps)


def test_implicit_derivatives_of_every_order(x64):
    def solved(p):
        return sum(Bijection(lambda x: jnp.sinh(p[0] * x)).inverse_and_log_det(p[1]))

    def exact(p):
        return jnp.arcsinh(p[1]) / p[0] - jnp.log(p[0] * jnp.hypot(1, p[1]))

    point = jnp.array([0.7, -30.0])
    for derivative in (jax.grad, jax.hessian):
        close(jax.jit(derivative(solved))(point), derivative(exact)(point), 1e-9)
