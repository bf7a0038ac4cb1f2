"""Fitting a `JointGaussian` to a target, from its derivatives near a few draws."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy import sparse

from reparam import devices
from reparam.transport.joint.block import JointGaussian
from reparam.transport.joint.curvature import Curvature
from reparam.transport.joint.dependence import Dependence, find_dependence
from reparam.transport.joint.features import Features
from reparam.transport.joint.ordering import Places, Plan, cheapest_plan, dense_plan
from reparam.transport.joint.precision import Precision
from reparam.transport.joint.probing import Probe, Term, low_rank_factor
from reparam.transport.joint.roles import Roles, find_roles
from reparam.transport.joint.substitution import UnitTriangular

# This many terms of one family and with the same hyperparameters are measured as one.
_ALIKE = 6
# In microseconds with the gradient, for an entry of a whole vector and for a listed one.
_IN_VECTOR, _LISTED = 0.0002, 0.008


class Entries(NamedTuple):
    """The precision, with the linear part as one more row: `values` times the factors `left` and
    `right`, which belong to the row and to the column."""

    rows: np.ndarray
    columns: np.ndarray
    left: np.ndarray
    right: np.ndarray
    values: np.ndarray

    @classmethod
    def join(cls, parts: list["Entries"]) -> "Entries":
        """Those of all `parts` that are finite and not zero."""
        whole = [np.concatenate(x) for x in zip(*(np.broadcast_arrays(*p) for p in parts))]
        return cls(*(x[np.nan_to_num(whole[-1], posinf=0, neginf=0) != 0] for x in whole))


class Factors:
    """The distinct factors met so far. The first is 1."""

    def __init__(self, features: Features) -> None:
        self.multiplied, self.exponents = [0], [np.zeros_like(features(features.center))]
        self._known = {(0, self.exponents[0].tobytes()): 0}
        grid = features.center + np.outer([-1, -0.5, 0.5, 1], features.limits)
        self._reach = np.abs(features(grid) - features(features.center)).max(0)

    def of(self, feature: int, exponents: np.ndarray) -> np.ndarray:
        """The factor for each column of `exponents`. Those that differ by rounding share one."""
        keys = np.round(1e3 * exponents.T * self._reach) + 0.0
        keys, firsts, kinds = np.unique(keys, True, True, axis=0)
        found = []
        for key, first in zip(keys, firsts):
            found.append(self._known.setdefault((feature, key.tobytes()), len(self._known)))
            if found[-1] == len(self.exponents):
                self.multiplied.append(feature)
                self.exponents.append(exponents[:, first])
        return np.array(found)[kinds.ravel()]


def _groups(curvature: Curvature, roles: Roles) -> list[list[str]]:
    """Terms that are measured together."""
    sites, alike = curvature.target.sites, defaultdict(list)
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
    return Features(probe.center, np.where(bounded, np.clip(reach, 1, 4), reach))


def _entries(term: Term, dependence: Dependence, factors: Factors) -> list[Entries]:
    elements, (rows, columns, *_) = term.elements, term.pattern
    right, found = factors.of(0, dependence.log_scales), []
    for feature, (entries, linear) in dependence.parts.items():
        left = factors.of(feature, dependence.log_scales) if feature else right
        found += [
            Entries(elements[rows], elements[columns], left[rows], right[columns], entries),
            Entries(np.array(term.probe.size), elements, left[-1], right[:-1], linear),
        ]
    return found


def _shifted(entries: Entries, loc: np.ndarray) -> Entries:
    """For the elements less `loc`, so that a far-off location costs float32 no digits."""
    rows, columns, left, right, values = (x[entries.rows < len(loc)] for x in entries)
    last = np.array(len(loc))
    lower = Entries(last, rows, right, left, -values * loc[columns])
    upper = Entries(last, columns, left, right, -values * loc[rows] * (rows != columns))
    return Entries.join([entries, lower, upper])


def _typical(entries: Entries, factors: Factors, features: Features, size: int) -> sparse.csr_array:
    """The precision matrix at the center, where every exponential is 1."""
    at_center = features(features.center)[factors.multiplied]
    rows, columns, left, right, values = (x[entries.rows < size] for x in entries)
    values = values * at_center[left] * at_center[right] / (1 + (rows == columns))
    lower = sparse.csr_array((values, (rows, columns)), (size, size))
    return lower + lower.T


def _precision(
    entries: Entries, places: np.ndarray, length: int, factors: Factors, features: Features
) -> Precision:
    count, exponents = len(factors.exponents), np.array(factors.exponents)
    # A factor whose entries are all tiny at the center takes their size, lest they underflow.
    shares, on_diagonal = np.zeros(count), entries.rows == entries.columns
    for side in (entries.left, entries.right):
        np.maximum.at(shares, side[on_diagonal], np.abs(entries.values[on_diagonal]))
    sizes = np.sqrt(np.where((shares > 0) & (shares < 1e-4), shares, 1))
    exponents[:, 0] += np.log(sizes)
    values = entries.values / sizes[entries.left] / sizes[entries.right]
    low, high = np.sort([entries.left, entries.right], 0)
    pairs, which = np.unique(low * count + high, return_inverse=True)
    table = sparse.csr_array((values, (which, places)), (len(pairs), length))
    shared = _LISTED * np.diff(table.indptr) > _IN_VECTOR * length
    shared[0] = True
    rest, pairs = table[~shared].tocoo(), np.array(np.divmod(pairs, count), np.uint32)
    listed = np.vstack([pairs[:, ~shared][:, rest.row], rest.col.astype(np.uint32)])
    multiplied = np.array(factors.multiplied, np.uint32)
    return Precision(
        features, multiplied, exponents, pairs[:, shared], table[shared].toarray(), listed, rest.data
    )


def fit_joint(
    curvature: Curvature, draws: np.ndarray, rng: np.random.Generator
) -> tuple[JointGaussian, Plan]:
    """The block for unconstrained `draws`, and how it is factored, with its whole cost.

    Raises:
        TooDenseError: If no sparse form is found, and the block is too large for a dense one.
    """
    roles = find_roles(curvature, draws, rng)
    probe = Probe(curvature, roles, draws)
    size, groups = probe.size, _groups(curvature, roles)
    low_ranks = [low_rank_factor(probe, names, rng) for names in groups]
    plain = [names for names, factor in zip(groups, low_ranks) if factor is None]
    probe.sum_increments([name for names in plain for name in names])
    features = _features(probe, roles)
    factors, parts, limits = Factors(features), [], np.full_like(features.limits, np.inf)
    for names in plain:
        if len((term := Term(probe, names, rng)).elements):
            dependence = find_dependence(term, features)
            parts += _entries(term, dependence, factors)
            limits[dependence.inexact] = features.limits[dependence.inexact]

    own, mean, variance = np.arange(size), probe.y.mean(0), probe.y.var(0)
    one, last = np.array(0), np.array(size)
    parts.append(Entries(own, own, one, one, np.zeros(size)))
    diagonal = _typical(Entries.join(parts), factors, features, size).diagonal()
    # A kinked prior has no curvature to measure, and heavy tails may have a negative one.
    missing = np.where(diagonal * variance < 0.02, 1 / variance - diagonal, 0)
    parts += [Entries(own, own, one, one, missing), Entries(last, own, one, one, missing * mean)]
    loc, scale = np.where(mean**2 > 100 * variance, mean, 0), (diagonal + missing) ** -0.5
    parts, extra = [_shifted(Entries.join(parts), loc)], 1
    for names, factor in zip(groups, low_ranks):
        if factor is not None:
            factor = factor @ probe.differencing
            slope = probe(names, probe.center, mean, mean)[0][0]
            parts.append(Entries(last, own, one, one, slope + factor.T @ (factor @ (mean - loc))))
            for row in factor:
                parts.append(Entries(last + extra, own, one, one, row))
                extra += 1
    entries, scales = Entries.join(parts), np.append(scale, np.ones(extra))
    entries = entries._replace(values=entries.values * scales[entries.rows] * scale[entries.columns])

    links = np.array(entries[:2])[:, (entries.rows < size) & (entries.rows != entries.columns)]
    graph = sparse.csr_array((np.ones(links.shape[1]), tuple(links)), (size, size))
    graph = (graph + graph.T).sign()
    plan = (
        dense_plan(size, extra)
        if devices.on_accelerator()
        else cheapest_plan(graph, _typical(entries, factors, features, size), extra)
    )
    places, ranks = Places(plan, extra), np.append(np.argsort(plan.order), size + np.arange(extra))
    at = places(ranks[entries.rows], ranks[entries.columns])
    precision = _precision(entries, at, places.length, factors, features.replace(limits=limits))
    lags = sparse.tril(probe.differencing, -1, "csr").tocoo()
    sites = curvature.target.sites
    block = JointGaussian(
        roles.members[0],
        tuple((name, sites[name].free_shape) for name in roles.members),
        tuple(roles.hyperparameters),
        precision,
        places.elimination(),
        np.array([plan.order, ranks[:size]], np.uint32),
        loc,
        scale,
        UnitTriangular(lags.row.astype(np.uint32), lags.col.astype(np.uint32)),
        lags.data,
    )
    cost = _IN_VECTOR * precision.vectors.size + _LISTED * len(precision.constants)
    return block, plan._replace(cost=plan.cost + cost)
