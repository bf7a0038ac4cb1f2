"""Conditional transport: a site, standardized by its prior and by pseudo-observations.

With prior location `mu` and scale `s`, and a Gaussian pseudo-observation of mean `m` and precision
`k` that stands in for everything downstream, the conditional posterior has precision `q / s^2`
with `q = 1 + k s^2`. Non-centering is `k = 0` and centering is the limit of large `k`.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from reparam.families.scales import LocationScale
from reparam.pytree import Array, static
from reparam.target.structure import SiteInfo, Structure
from reparam.transport.block import Given, Parts, SiteBlock
from reparam.transport.observation import PseudoObservations
from reparam.transport.regression import fit_observations

# Bounds on the regressors of a pseudo-observation, which keep the cost linear in the dimension.
_MOST_FEATURES = 32
_MOST_NEIGHBOURS = 3


def _regressors(name: str, structure: Structure, known: Sequence[str]) -> tuple[list, list]:
    sites, site = structure.sites, structure.sites[name]
    features, neighbours = [], []
    if site.frames or site.size > _MOST_FEATURES / 2:
        alike = [n for n in known if sites[n].free_shape == site.free_shape]
        neighbours = [n for n in alike if sites[n].frames == site.frames][-_MOST_NEIGHBOURS:]
    room = _MOST_FEATURES
    for other in sorted(
        set(known) - set(neighbours), key=lambda n: (sites[n].size, n not in site.parents, n)
    ):
        if (room := room - sites[other].size) >= 0:
            features.append(other)
    return features, neighbours


class Conditional(SiteBlock):
    """`features` are small global sites, and `neighbours` share the site's plates and shape."""

    observations: PseudoObservations
    features: tuple[str, ...] = static()
    neighbours: tuple[str, ...] = static()
    # The kind of `Scale` that the block removes.
    scale: ClassVar[type | None]

    @classmethod
    def suits(cls, site: SiteInfo) -> bool:
        return site.plain_prior and site.scale is cls.scale

    @classmethod
    def has_full_precision(cls, site: SiteInfo) -> bool:
        """Whether the elements along the last axis share a precision matrix."""
        return False

    @classmethod
    def start(cls, name: str, structure: Structure, known: Sequence[str], precision: float) -> Self:
        site = structure.sites[name]
        features, neighbours = _regressors(name, structure, known)
        observations = PseudoObservations.at_zero(
            site.free_shape,
            sum(structure.sites[other].size for other in features),
            len(neighbours),
            precision,
            full=cls.has_full_precision(site),
        )
        return cls(name, observations, tuple(features), tuple(neighbours))

    def prior(self, given: Given, otherwise: LocationScale) -> Any:
        """The site's prior. If the model now has another kind, any fixed one keeps it exact."""
        suits = given.prior is not None and type(given.prior.scale) is self.scale
        return given.prior if suits else otherwise

    def observed(self, given: Given) -> tuple[Array, Array]:
        """The pseudo-observations' mean and precision, given the other latents."""
        features = (jnp.ravel(given.known(name)) for name in self.features)
        return self.observations.at_step(given.at_step).at(
            jnp.concatenate([jnp.zeros(0), *features]),
            [given.at_step(given.known(name)) for name in self.neighbours],
        )

    def fit(self, draws: Parts, downstream: Parts) -> Self:
        """The scores hold later sites' `w` still, so refitting passes messages up a hierarchy."""
        value = draws[self.site]
        features = [draws[name].reshape(len(value), draws[name][0].size) for name in self.features]
        try:
            fitted = fit_observations(
                self.observations,
                value,
                downstream[self.site],
                np.column_stack([np.zeros((len(value), 0)), *features]),
                [draws[name] for name in self.neighbours],
            )
        except np.linalg.LinAlgError:
            return self
        finite = all(np.isfinite(array).all() for array in jax.tree.leaves(fitted))
        return self.replace(observations=fitted) if finite else self

    def weights(self) -> dict[str, Array]:
        mean = self.observations.mean
        return {"mean": mean, "root_precision": np.ones_like(mean)}

    def with_weights(self, weights: dict[str, Array]) -> Self:
        # A square can reach zero, which is exact non-centering, in a few steps.
        strength, start = weights["root_precision"] ** 2, self.observations
        precision = start.precision * (strength[..., None] if start.is_full else strength)
        return self.replace(observations=start.replace(mean=weights["mean"], precision=precision))

    @property
    def typical(self) -> tuple[np.ndarray, np.ndarray]:
        """Each element's pseudo-observation and its precision, at the other latents' center."""
        mean, precision = self.observations.mean, self.observations.precision
        return mean, np.diagonal(precision, 0, -2, -1) if self.observations.is_full else precision

    def shares(self, variance: np.ndarray) -> np.ndarray:
        """How much of each element's precision the data give, for this prior variance."""
        ratio = variance * self.typical[1]
        return ratio / (1 + ratio)

    def simplified(self, weight: float = 1.0) -> Self:
        """With `weight` times the typical precision, whatever the other latents are."""
        own = self.observations
        level = {name: np.zeros_like(getattr(own, name)) for name in ("slopes", "pulls", "shares")}
        return self.replace(observations=own.replace(precision=weight * own.precision, **level))

    def describe(self, structure: Structure, variance: np.ndarray) -> tuple[str, str]:
        fitted, sites = self.observations, structure.sites
        inputs = [n for n in self.features for _ in range(sites[n].size)] + list(self.neighbours)
        drivers, benders = (
            " and ".join(dict.fromkeys(inputs[j] for j in np.flatnonzero(used)))
            for used in (fitted.rates.any(0), fitted.bends)
        )
        curves = benders and f"; its mean curves with {benders}"
        if not sites[self.site].is_hierarchical:
            why = drivers and f"its spread varies with {drivers}"
            return "standardized given the others", (
                why or "it shifts with the other latents"
            ) + curves
        low, high = np.quantile(self.shares(variance), [0.05, 0.95])
        choice = "non-centered" if high < 0.2 else "centered" if low > 0.8 else "partly centered"
        share = f"{low:.0%}" if high - low < 0.01 else f"{low:.0%} to {high:.0%}"
        varying = drivers and f", varying with {drivers}"
        return choice, f"data give {share} of its precision{varying}{curves}"
