"""Fitting a `JointGaussian` to a target, from its derivatives near a few draws."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from scipy import sparse

from reparam import devices
from reparam.transport.joint.block import JointGaussian
from reparam.transport.joint.curvature import Curvature
from reparam.transport.joint.dependence import find_dependence
from reparam.transport.joint.entries import Entries, Factors
from reparam.transport.joint.features import Features
from reparam.transport.joint.low_rank import find_total, low_rank_factor
from reparam.transport.joint.ordering import Places, Plan, cheapest_plan, dense_plan
from reparam.transport.joint.probing import Probe
from reparam.transport.joint.roles import Roles, find_roles
from reparam.transport.joint.sparsity import TooDenseError
from reparam.transport.joint.substitution import UnitTriangular
from reparam.transport.joint.terms import MOST_DENSE, Term

# This many terms of one family and with the same hyperparameters are measured as one.
_ALIKE = 6


class NoBlockError(Exception):
    """Its text says why a target gets no joint block."""


def _groups(curvature: Curvature, roles: Roles) -> list[list[str]]:
    """Terms that are measured together."""
    sites, alike = curvature.target.sites, defaultdict[object, list[str]](list)
    for name in curvature.terms:
        site = sites.get(name)
        if site is None or site.kind == "factor":
            alike[name].append(name)
        elif {name, *site.parents, *site.inputs} & set(roles.members):
            alike[site.family, site.kind, site.parents & set(roles.hyperparameters)].append(name)
    return [
        group
        for names in alike.values()
        for group in ([names] if len(names) >= _ALIKE else [[name] for name in names])
    ]


def _features(probe: Probe, roles: Roles) -> Features:
    """With limits that draws seldom pass, since early ones understate the spread."""
    sites = probe.curvature.target.sites
    bounded = [sites[n].constrained for n in roles.hyperparameters for _ in range(sites[n].size)]
    reach = 5 * probe.h.std(0) + 1e-4 * np.abs(probe.center)
    return Features(probe.center, np.where(bounded, np.clip(reach, 0.5, 4), reach))


def _terms(
    probe: Probe, groups: list[list[str]], rng: np.random.Generator
) -> tuple[list[Term], list[tuple[list[str], np.ndarray]]]:
    """The terms that have a sparse part, and the names and factors of those of low rank."""
    low_rank = [(g, f) for g in groups if (f := low_rank_factor(probe, g, rng)) is not None]
    rest = [(g, find_total(probe, g)) for g in groups if g not in (names for names, _ in low_rank)]
    summed = np.concatenate([[], *(total.site for _, total in rest if total)])
    probe.sum_increments([name for names, total in rest if not total for name in names], summed)
    terms = [Term(probe, names, total, rng) for names, total in rest]
    return [term for term in terms if len(term.elements)], low_rank


def _standardized(
    probe: Probe, entries: Entries, factors: Factors, *, shift: bool
) -> tuple[Entries, np.ndarray, np.ndarray]:
    """The entries for elements with a diagonal of about 1, and their location and scale."""
    mean, variance = probe.y.mean(0), probe.y.var(0)
    diagonal = entries.typical(factors, probe.size).diagonal()
    # A kinked prior has no curvature to measure, and heavy tails may have a negative one.
    missing = np.where(diagonal * variance < 0.02, 1 / variance - diagonal, 0)
    added = Entries.fixed(np.arange(probe.size), missing), Entries.fixed(probe.size, missing * mean)
    loc = np.where(shift & (mean**2 > 100 * variance), mean, 0)
    return Entries.join([entries, *added]).shifted(loc), loc, (diagonal + missing) ** -0.5


def fit_joint(
    curvature: Curvature,
    draws: np.ndarray,
    rng: np.random.Generator,
    pays: Callable[[float], bool] = lambda cost: True,
) -> tuple[JointGaussian, Plan]:
    """The block for unconstrained `draws`, and how it is factored, with its whole cost.

    `pays` judges a cost: that of factoring before any memory is spent on it, and then the whole.
    """
    if not draws.std(0).all():
        raise NoBlockError("the chains have not moved")
    try:
        # Underflow far out on a grid is expected, and leaves values that are then left out.
        with np.errstate(all="ignore"):
            return _fit(curvature, draws, rng, pays)
    except TooDenseError as error:
        raise NoBlockError(f"over {MOST_DENSE} elements are each linked to many others") from error
    except (np.linalg.LinAlgError, RuntimeError) as error:
        raise NoBlockError("its precision matrix is singular or not finite") from error


def _fit(
    curvature: Curvature, draws: np.ndarray, rng: np.random.Generator, pays: Callable[[float], bool]
) -> tuple[JointGaussian, Plan]:
    roles = find_roles(curvature, draws, rng)
    probe = Probe(curvature, roles, draws)
    terms, low_rank = _terms(probe, _groups(curvature, roles), rng)
    totals = {term.total.site[0]: term.total.ones for term in terms if term.total}
    size, first_total = probe.size, probe.size + 1 + sum(len(factor) for _, factor in low_rank)
    extra = first_total - size + 2 * len(totals)

    features = _features(probe, roles)
    factors, limits = Factors(features), np.full_like(features.limits, np.inf)
    parts = [Entries.fixed(size, np.zeros(size))]
    for term in terms:
        dependence = find_dependence(term, terms, features)
        row = first_total + [*totals].index(term.total.site[0]) if term.total else -1
        parts.append(Entries.of(term, dependence, factors, row))
        limits[dependence.inexact] = features.limits[dependence.inexact]
    entries, loc, scale = _standardized(probe, Entries.join(parts), factors, shift=not totals)
    parts, vectors, mean = [entries], [], probe.y.mean(0)
    for names, factor in low_rank:
        vectors += [*(factor := factor @ probe.differencing)]
        slope = probe(names, probe.center, mean, mean)[0][0]
        parts.append(Entries.fixed(size, slope + factor.T @ (factor @ (mean - loc))))
    parts += [Entries.fixed(row, x) for row, x in enumerate(vectors, size + 1)]
    parts += [
        Entries.fixed(row, x) for row, x in enumerate(totals.values(), first_total + len(totals))
    ]
    entries = Entries.join(parts).scaled(scale)

    plan = (
        dense_plan(size)
        if devices.on_accelerator()
        else cheapest_plan(entries.graph(size), entries.typical(factors, size), extra)
    )
    if not pays(plan.cost):
        raise NoBlockError("factoring its precision matrix would cost more than it could gain")
    places, ranks = Places(plan, extra), np.append(np.argsort(plan.order), size + np.arange(extra))
    at = places(ranks[entries.rows], ranks[entries.columns])
    precision, cost = entries.precision(at, places.length, factors, limits)
    if not pays(plan.cost + cost):
        raise NoBlockError("assembling its precision matrix would cost more than it could gain")
    lags = sparse.tril(probe.differencing, -1, "csr").tocoo()
    block = JointGaussian(
        roles.members[0],
        tuple((name, curvature.target.sites[name].free_shape) for name in roles.members),
        tuple(roles.hyperparameters),
        len(totals),
        precision,
        places.elimination(),
        np.array([plan.order, ranks[:size]], np.uint32),
        loc,
        scale,
        UnitTriangular(lags.row.astype(np.uint32), lags.col.astype(np.uint32)),
        lags.data,
    )
    return block, plan._replace(cost=plan.cost + cost)
