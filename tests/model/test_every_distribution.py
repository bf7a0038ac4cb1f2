"""Every continuous NumPyro distribution against every built-in transform."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.distributions import biject_to, constraints, transforms

import reparam
from tests.helpers import close, free_logp, trace

COV = np.array([[2.0, 0.5], [0.5, 1.0]])
TRIL = np.linalg.cholesky(COV)
CORR = np.array([[1.0, 0.3], [0.3, 1.0]])
TWO = np.array([0.3, 1.2])
HALVES = np.array([0.4, 0.6])

# The arguments of each class, made late so that they take the test's precision.
ARGUMENTS = {
    "AsymmetricLaplace": lambda: (0.5, 2.0, 0.7),
    "AsymmetricLaplaceQuantile": lambda: (0.5, 2.0, 0.3),
    "Beta": lambda: (2.0, 3.0),
    "BetaProportion": lambda: (0.3, 5.0),
    "CAR": lambda: (TWO, 0.5, 2.0, np.array([[0.0, 1.0], [1.0, 0.0]])),
    "Cauchy": lambda: (0.5, 2.0),
    "Chi2": lambda: (3.0,),
    "CirculantNormal": lambda: (jnp.zeros(3), jnp.array([2.0, 0.5, 0.5])),
    "Dagum": lambda: (2.0, 3.0, 1.5),
    "Delta": lambda: (1.0,),
    "Dirichlet": lambda: (np.array([2.0, 3.0, 0.5]),),
    "DoublyTruncatedPowerLaw": lambda: (-2.0, 1.0, 4.0),
    "EulerMaruyama": lambda: (jnp.arange(3.0), lambda x, t: (-x, 1.0), dist.Normal()),
    "ExpandedDistribution": lambda: (dist.Gamma(3.0, 2.0), (2,)),
    "Exponential": lambda: (2.0,),
    "FoldedDistribution": lambda: (dist.StudentT(3.0, 1.0, 2.0),),
    "Gamma": lambda: (3.0, 2.0),
    "GaussianCopula": lambda: (dist.Exponential(2.0), CORR),
    "GaussianCopulaBeta": lambda: (TWO + 1, TWO + 2, CORR),
    "GaussianRandomWalk": lambda: (2.0, 3),
    "GaussianStateSpace": lambda: (2, jnp.asarray(CORR), jnp.asarray(COV)),
    "Gompertz": lambda: (0.5, 0.7),
    "Gumbel": lambda: (0.5, 2.0),
    "HalfCauchy": lambda: (2.0,),
    "HalfNormal": lambda: (2.0,),
    "HurdleGamma": lambda: (0.3, 2.0, 1.0),
    "HurdleLogNormal": lambda: (0.3, 0.0, 1.0),
    "HurdleLogits": lambda: (dist.Gamma(2.0, 1.0), 0.3),
    "HurdleProbs": lambda: (dist.Gamma(2.0, 1.0), 0.3),
    "ImproperUniform": lambda: (constraints.positive_ordered_vector, (), (3,)),
    "Independent": lambda: (dist.Beta(TWO, 2.0), 1),
    "IntervalCensoredDistribution": lambda: (dist.Normal(), False, False),
    "InverseGamma": lambda: (3.0, 2.0),
    "InverseWishart": lambda: (4.0, COV),
    "InverseWishartCholesky": lambda: (4.0, COV),
    "Kumaraswamy": lambda: (2.0, 3.0),
    "LKJ": lambda: (3, 2.0),
    "LKJCholesky": lambda: (3, 2.0),
    "Laplace": lambda: (0.5, 2.0),
    "LeftCensoredDistribution": lambda: (dist.LogNormal(), False),
    "LeftTruncatedDistribution": lambda: (dist.Normal(), 0.5),
    "LeftTruncatedGamma": lambda: (dist.Gamma(3.0, 2.0), 0.5),
    "Levy": lambda: (0.5, 2.0),
    "LogNormal": lambda: (0.5, 2.0),
    "LogUniform": lambda: (0.5, 4.0),
    "Logistic": lambda: (0.5, 2.0),
    "LowRankMultivariateNormal": lambda: (TWO, TWO[:, None], TWO),
    "LowerTruncatedPowerLaw": lambda: (-2.0, 1.5),
    "MaskedDistribution": lambda: (dist.Gamma(TWO, 2.0), np.array([True, False])),
    "MatrixNormal": lambda: (COV, TRIL, 2 * TRIL),
    "MixtureGeneral": lambda: (dist.Categorical(HALVES), [dist.Gamma(3.0), dist.HalfNormal()]),
    "MixtureSameFamily": lambda: (dist.Categorical(HALVES), dist.Gamma(TWO, 2.0)),
    "MultivariateNormal": lambda: (TWO, COV),
    "MultivariateStudentT": lambda: (4.0, TWO, TRIL),
    "Normal": lambda: (0.5, 2.0),
    "Pareto": lambda: (1.5, 3.0),
    "ProjectedNormal": lambda: (TWO,),
    "RelaxedBernoulliLogits": lambda: (0.7, 0.3),
    "RightCensoredDistribution": lambda: (dist.LogNormal(), False),
    "RightTruncatedDistribution": lambda: (dist.Normal(), 0.5),
    "RightTruncatedGamma": lambda: (dist.Gamma(3.0, 2.0), 4.0),
    "SineBivariateVonMises": lambda: (0.1, 0.2, 1.0, 2.0, 0.5),
    "SineSkewed": lambda: (dist.VonMises(TWO, 2.0).to_event(1), TWO / 4),
    "SoftLaplace": lambda: (0.5, 2.0),
    "StudentT": lambda: (4.0, 0.5, 2.0),
    "TransformedDistribution": lambda: (dist.Normal(), transforms.ExpTransform()),
    "TruncatedPolyaGamma": lambda: (),
    "TwoSidedTruncatedDistribution": lambda: (dist.Normal(), 0.5, 3.0),
    "TwoSidedTruncatedGamma": lambda: (dist.Gamma(3.0, 2.0), 0.5, 3.0),
    "Uniform": lambda: (2.0, 5.0),
    "Unit": lambda: (1.0,),
    "VonMises": lambda: (0.5, 2.0),
    "Weibull": lambda: (2.0, 1.5),
    "Wishart": lambda: (4.0, COV),
    "WishartCholesky": lambda: (4.0, COV),
    "ZeroSumNormal": lambda: (2.0, (3,)),
}
TRANSFORMS = {
    **{name: name for name in sorted(set(reparam.registered()) - {"abs", "square", "circular"})},
    "power": reparam.Power(-1.5),
    "affine": reparam.Affine(1.0, -2.0),
    "box_cox": reparam.BoxCox(0.3),
    "offset": reparam.OffsetMultiplier(1.0, 3.0),
    "shrunk": reparam.Shrinkage(0.5, 2.0),
    "partly": reparam.NonCentered(0.3),
    "stack": reparam.Stack("unconstrain", reparam.Affine(0.5, 2.0)),
}
# These depend on the family, and not on the support alone.
BY_FAMILY = {"non_centered", "partly", "shrunk", "normal_score"}
BY_SUPPORT = {
    type(constraints.simplex): {"alr", "ilr", "stick_breaking"},
    type(constraints.positive_ordered_vector): {"log", "ordered"},
    constraints.zero_sum: {"sum_to_zero"},
    type(constraints.positive_definite): {"log_cholesky", "precision_to_covariance"},
    type(constraints.lower_cholesky): {"log_cholesky"},
}


def expected_to_work(prior):
    """Worked out here from the support alone, so that a needless refusal fails too."""
    support = getattr(prior.support, "base_constraint", prior.support)
    atoms = ("Hurdle", "Censored", "Delta", "Unit")
    if support is constraints.sphere or any(word in type(prior).__name__ for word in atoms):
        return set()
    low, high = (getattr(support, end, None) for end in ("lower_bound", "upper_bound"))
    works = {"unconstrain", "stack", *BY_SUPPORT.get(type(support), ())}
    if support is constraints.real:
        works.add("offset")
    if support is constraints.real or low is not None or high is not None:
        works |= {"exp", "affine"}
    if low is not None and low >= 0:
        works |= {"log", "softplus", "precision_to_scale", "variance_to_scale", "power", "box_cox"}
    if low is not None and high is not None:
        works |= {"logit", "probit"}
    return works


def test_the_table_is_complete():
    def is_continuous(cls):
        support = inspect.getattr_static(cls, "support")
        try:
            return not support.is_discrete
        except AttributeError, NotImplementedError:
            return True

    classes = {name: getattr(dist, name) for name in set(dist.__all__) - {"Distribution"}}
    continuous = {
        name
        for name, cls in classes.items()
        if inspect.isclass(cls) and issubclass(cls, dist.Distribution) and is_continuous(cls)
    }
    assert continuous == set(ARGUMENTS)


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.slow
def test_exact_or_refused(name, x64, record_property):
    prior = getattr(dist, name)(*ARGUMENTS[name]())

    def plain():
        numpyro.sample("x", prior)
        # With no data, a heavy tail beyond the floats would be reason to refuse "exp".
        numpyro.sample("y", dist.Normal(), obs=0.0)

    models = {}
    for i, transform in TRANSFORMS.items():
        model = reparam.apply(plain, {"x": reparam.Stack(transform, name="u")})
        try:
            reparam.explain(model)
        except reparam.ReparamError as error:
            assert str(error).startswith("Site 'x': ")
        else:
            models[i] = model
    assert set(models) - BY_FAMILY == expected_to_work(prior)
    record_property("pairs", (len(models), len(TRANSFORMS) - len(models)))
    if not models:
        return
    default = biject_to(prior.support)
    shape = default.inverse_shape(prior.shape())

    def both(model, z):
        def to_default(z):
            def constrain(site):
                return biject_to(site["fn"].support)(z) if site["name"] == "u" else None

            return default.inv(
                trace(handlers.substitute(model, substitute_fn=constrain))["x"]["value"]
            )

        log_det = jnp.linalg.slogdet(jax.jacfwd(to_default)(z).reshape(z.size, z.size))[1]
        return free_logp(model, u=z), free_logp(plain, x=to_default(z)) + log_det

    points = np.random.default_rng(0).uniform(-1, 1, (4, *shape))
    results = jax.jit(jax.vmap(lambda z: [both(model, z) for model in models.values()]))(points)
    assert np.isfinite(results).all()
    for ours, reference in results:
        close(ours, reference, 1e-7)
