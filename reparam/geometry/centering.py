"""Which hierarchical sites should be centered, non-centered, or something in between."""

from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
import numpy as np

from reparam.families.table import family_of
from reparam.geometry.findings import Finding, ScoredDraws, correlations, listed
from reparam.geometry.spec import literal, rounded
from reparam.indices import element_name
from reparam.pytree import Array, Record, static
from reparam.target.latents import Moved
from reparam.target.structure import SiteInfo, Structure
from reparam.transport.block import Block, Given
from reparam.transport.conditional import Conditional
from reparam.transport.coordinates import Scores
from reparam.transport.elementwise import Elementwise
from reparam.transport.plan import plan_blocks

# A simpler form is taken if it loses no more than this, in the log of a sampler's reach.
_TOLERANCE = 0.25
# Beyond this many blocks they are all judged together, so that the time stays linear.
_MOST_JUDGED = 12
_SMALL = 16
# If the data give less than this share of the precision, plain non-centering is as good.
_WEAK = 0.2


class Centering(Record, tag="Centering"):
    """The arguments of `Shrinkage` for one site, or None for "non_centered"."""

    estimate: Array
    precision: Array
    constrained: bool = static()

    @classmethod
    def of(cls, block: Conditional, site: SiteInfo) -> Self:
        """What a block does at typical values of the other latents."""
        family, (mean, precision) = family_of(site.family), block.typical
        if not precision.any() and family.exact and (family.gaussian or not site.constrained):
            return cls(None, None, False)
        estimate = rounded(mean * (precision > 0), 0.1 / np.sqrt(precision + 1e-300))
        return cls(estimate, rounded(precision, 0.05 * precision), site.constrained)

    @property
    def layers(self) -> list[str]:
        """As code."""
        if self.precision is None:
            return ['"non_centered"']
        arguments = f"estimate={literal(self.estimate)}, precision={literal(self.precision)}"
        arguments *= bool(np.any(self.precision))
        return ['"unconstrain"'] * self.constrained + [f"reparam.Shrinkage({arguments})"]


def can_shrink(block: Block, site: SiteInfo) -> bool:
    """Whether `Shrinkage` can stand for the block, with an estimate for each element."""
    return isinstance(block, Elementwise) and not site.loop and site.shape == site.free_shape


def nearest_centering(block: Block, site: SiteInfo, variance: np.ndarray) -> Centering | None:
    """The named transform most like a tuned block, given each element's usual prior variance."""
    if not (
        isinstance(block, Conditional) and _is_eligible(site) and getattr(block, "active", True)
    ):
        return None
    low, middle, high = np.quantile(block.shares(variance), [0.05, 0.5, 0.95])
    if high > _WEAK and low < 1 - _WEAK and can_shrink(block, site):
        return Centering.of(block, site)
    return Centering.of(block.simplified(weight=0.0), site) if middle < 0.5 else None


def _is_eligible(site: SiteInfo) -> bool:
    """Whether some named transform removes the site's location and scale."""
    named = site.scale is Elementwise.scale or family_of(site.family).exact
    return bool(site.is_hierarchical and named and not site.circular)


class Switched(Block):
    """A block that can be turned off, so that one program serves for every choice."""

    block: Conditional
    on: Array

    @property
    def sites(self) -> list[str]:
        return self.block.sites

    def standardize(self, u: Array, given: Given) -> Array:
        return jnp.where(self.on, self.block.standardize(u, given), u)

    def move(self, w: Array, given: Given) -> Moved:
        moved = self.block.move(jnp.where(self.on, w, 0.0), given)
        u, log_det = jnp.where(self.on, moved.u, w), jnp.where(self.on, moved.log_det, 0.0)
        return moved._replace(u=u, log_det=log_det, log_prior=None)

    def describe(self, structure: Structure, variance: np.ndarray) -> tuple[str, str]:
        return self.block.describe(structure, variance)


Blocks = dict[str, Switched]


def switched_off(structure: Structure) -> Blocks:
    """A block for each hierarchical site that a named transform could standardize."""
    return {
        name: Switched(name, block, np.array(False))
        for name, block in plan_blocks(structure, precision=0.0).items()
        if isinstance(block, Conditional) and _is_eligible(structure.sites[name])
    }


class CenteringSearch:
    """Chooses `blocks`, given a function from any blocks to the scores of the same draws."""

    def __init__(
        self, plain: ScoredDraws, blocks: Blocks, score: Callable[[Blocks], Scores]
    ) -> None:
        self.plain, self.sites, self._scorer = plain, plain.target.sites, score
        self._known: dict[tuple, Scores] = {}
        sizes = {name: len(columns) for name, columns in plain.columns.items()}
        moved = {name for block in blocks.values() for name in block.sites}
        # The elements that are judged together. Those of a small site each stand alone.
        self._groups = [plain.columns_of(block.sites) for block in blocks.values()]
        for name in (name for name in sizes if name not in moved):
            self._groups += np.split(
                plain.columns[name], sizes[name] if sizes[name] <= _SMALL else 1
            )
        off, non_centered = blocks, {n: b.replace(on=np.array(True)) for n, b in blocks.items()}
        self._fitted = {name: switched.block for name, switched in blocks.items()}
        self.blocks = self._shrunk(non_centered)
        self.scores = self._score(self.blocks)
        judged = [[name] for name in blocks] if len(blocks) <= _MOST_JUDGED else [[*blocks]]
        # By block, the scores with that one centered.
        self._centered: dict[str, Scores] = {}
        for names in judged:
            best = self.scores
            # A funnel is crossed by a random walk, so what centering adds counts as a square.
            for simpler, power in ((non_centered, 1), (off, 2)):
                scores = self._score(trial := self.blocks | {name: simpler[name] for name in names})
                if (loss := self._loss(scores, best, power)) <= _TOLERANCE:
                    self.blocks, self.scores, best = trial, scores, scores if loss < 0 else best
        for names in judged:
            if names := [name for name in names if self.blocks[name].on]:
                scores = self._score(self.blocks | {name: off[name] for name in names})
                self._centered |= dict.fromkeys(names, scores)

    def _score(self, blocks: Blocks) -> Scores:
        """Several of the choices are often the same."""
        key = tuple(b.block.typical[1].tobytes() if b.on else None for b in blocks.values())
        if key not in self._known:
            self._known[key] = self._scorer(blocks)
        return self._known[key]

    def _shrunk(self, blocks: Blocks) -> Blocks:
        """Each sweep passes what the data say one level further up."""
        layout = self.plain.target.layout
        for _ in range(min(len(blocks), 3)):
            scores = self._score(blocks)
            scores = scores.take(np.isfinite(scores.downstream).all(1))
            if len(scores.u) < _SMALL:
                break
            u, downstream = layout.split(scores.u), layout.split(scores.downstream)
            self._fitted = {n: b.block.fit(u, downstream).simplified() for n, b in blocks.items()}
            for name, fitted in self._fitted.items():
                strong = np.quantile(self._shares(name, scores), 0.95) > _WEAK
                weight = float(strong and can_shrink(fitted, self.sites[name]))
                blocks = blocks | {name: blocks[name].replace(block=fitted.simplified(weight))}
        return blocks

    def _shares(self, name: str, scores: Scores) -> np.ndarray:
        """How much of each element's precision the data give, at its prior's usual scale."""
        block = self._fitted[name]
        variance = np.median(scores.variance[:, self.plain.columns_of(block.sites)], 0)
        return block.shares(variance.reshape(block.observations.mean.shape))

    def _loss(self, new: Scores, old: Scores, power: int) -> float:
        """The log of how much stiffer the stiffest elements become, among those that change."""
        both = np.array([[_stiffness(x, own) for own in self._groups] for x in (new, old)])
        both = np.nan_to_num(both, nan=1e30, posinf=1e30)
        changed = np.abs(np.log(both[0] / both[1])) > 0.1
        both[0] *= np.maximum(both[0] / both[1], 1) ** (power - 1)
        return float(np.subtract(*np.log((both[:, changed] ** 3).sum(1) + 1)) / 3)

    @property
    def layers(self) -> dict[str, list[str]]:
        """The chosen transforms as code, by site."""
        return {
            name: Centering.of(switched.block.part(name), self.sites[name]).layers  # type: ignore[arg-type]
            for switched in self.blocks.values()
            for name in switched.sites
            if switched.on
        }

    def findings(self) -> list[Finding]:
        """One for each block that is in use."""
        return [self._finding(name, scores) for name, scores in self._centered.items()]

    def _scales(self, names: list[str], log_sd: np.ndarray) -> list[int]:
        """An element of each parent with which the prior's scale varies, the closest first."""
        draws, found = self.plain, []
        parents = set().union(*(self.sites[name].parents for name in names)) - set(names)
        for parent in parents & set(draws.columns):
            columns = draws.columns[parent]
            follows = [log_sd.mean(1), log_sd[:, 0]][: 1 + (len(columns) > _SMALL)]
            r = np.abs([correlations(draws.scores.u[:, columns], y) for y in follows]).max(0)
            found.append(
                (r.max() + (r.max() > 0.3) * (len(columns) <= _SMALL), columns[r.argmax()])
            )
        return [int(column) for r, column in sorted(found, reverse=True) if r > 0.3]

    def _finding(self, name: str, centered: Scores) -> Finding:
        draws, block, site = self.plain, self.blocks[name].block, self.sites[name]
        own = draws.columns_of(block.sites)
        parents = draws.columns_of(sorted((site.parents - set(block.sites)) & set(draws.columns)))
        before, after = (scores.score_w[:, parents].std(0) for scores in (centered, self.scores))
        gains = np.nan_to_num(before / after)
        severity = np.nanmax([*gains, _stiffness(centered, own) / _stiffness(self.scores, own)])
        log_sd = np.log(self.scores.variance[:, own]) / 2
        low, high = np.exp(np.median(np.quantile(log_sd, [0.01, 0.99], 0), 1))
        shares = self._shares(name, self.scores)
        weights = shares * block.typical[1].any()
        scales = self._scales(block.sites, log_sd) if high > 1.2 * low else []
        names, worst = listed(block.sites), int(own[shares.argmin()])
        weak = f"the data give it only {np.median(shares):.0%} of its precision"
        weak = f", and {weak}" * bool(np.median(shares) < 0.5 and can_shrink(block, site))
        evidence = {"centered": weights, "data_share": shares, "prior_scale": (low, high)}
        if scales:
            kind, others = "funnel", scales
            evidence["scale"] = draws.owner(scales[0])[0]
            message = (
                f"The prior scale of {names} follows {listed(map(draws.name, scales))}, from "
                f"{low:.2g} to {high:.2g} in these draws{weak}. No one step size suits both ends."
            )
        else:
            kind, others = "ridge", parents[np.argsort(-gains)[:1]].tolist()
            message = f"The prior ties {names} closely to {listed(map(draws.name, others))}{weak}."
        sites = (*block.sites, *draws.sites_of(others))
        fix = _advice(block.sites, site, weights)
        return Finding(kind, sites, message, fix, evidence, float(severity), (worst, *others[:1]))


def _stiffness(scores: Scores, columns: np.ndarray) -> float:
    """The elements' marginal spread over their conditional one, which is 1 at best."""
    ratios = scores.w[:, columns].var(0) * scores.score_w[:, columns].var(0)
    return float(np.sqrt(np.maximum(ratios, 1).mean()))


def _advice(names: list[str], site: SiteInfo, weights: np.ndarray) -> str:
    if not weights.any():
        return f"Non-center {listed(names)}."
    strong = np.flatnonzero(weights > 0.5).tolist()
    labels = [names[i] if names[1:] else element_name(names[0], site.shape, i) for i in strong[:6]]
    labels += [""] * (len(strong) - len(labels))
    how = "mostly non-centered" if not len(strong) else "mostly centered"
    if 0 < len(strong) < weights.size:
        how = f"mostly centered at {listed(labels)}, and mostly non-centered elsewhere"
    return f"Center {listed(names)} partly, with reparam.Shrinkage: {how}."
