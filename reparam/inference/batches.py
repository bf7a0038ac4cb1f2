"""Applying a function to every draw, in batches of bounded size."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reparam.devices import Threads, map_rows
from reparam.programs import Effort, Program, Replay
from reparam.pytree import Array
from reparam.target.layout import split

Groups = dict[str, dict[str, Array]]
# A batch holds about this many numbers, in at most this many draws.
_BATCH_NUMBERS, _MOST_DRAWS = 2**20, 250


class EachDraw:
    """Starts to compile `fn(shared, draw)`, which makes about `numbers` numbers.

    It returns arrays by group and name. The `constant` groups are the same for every draw.
    """

    def __init__(
        self, fn: Callable, shared: Any, draw: Any, numbers: int, constant: Collection[str] = ()
    ) -> None:
        self._size = min(max(_BATCH_NUMBERS // max(numbers, 1), 1), _MOST_DRAWS)
        self._shapes: dict[str, dict] = defaultdict(dict)

        def packed(shared: Any, draw: Any) -> tuple[dict[str, Array], Groups]:
            """One vector for each dtype, since every array that a loop fills has to compile."""
            groups, pieces = fn(shared, draw), defaultdict(list)
            for group in (group for group in groups if group not in constant):
                for name, x in sorted(groups[group].items(), key=lambda item: jnp.shape(item[1])):
                    self._shapes[(dtype := jnp.result_type(x).name)][group, name] = jnp.shape(x)
                    pieces[dtype].append(jnp.ravel(jnp.asarray(x)))
            vectors = {dtype: jnp.concatenate(own) for dtype, own in pieces.items()}
            return vectors, {group: groups[group] for group in constant}

        def batch(shared: Any, draws: Any) -> tuple[dict[str, Array], Groups]:
            first = jax.tree.map(lambda x: x[0], draws)
            return map_rows(lambda draw: one(shared, draw)[0], draws), one(shared, first)[1]

        one = Replay(packed, shared, draw)
        draws = jax.tree.map(lambda x: np.broadcast_to(x, (self._size, *np.shape(x))), draw)
        self._program = Threads(Program(batch, shared, draws, effort=Effort.LESS))

    def __call__(
        self,
        shared: Any,
        draws: Any,
        prepare: Callable[[Any], Any] = lambda rows: rows,
        without: Collection[str] = (),
    ) -> Groups:
        """The results for `draws`, which have chain and draw axes, `without` some groups.

        `prepare` turns rows of them into rows of `fn`'s argument.
        """
        lead = jax.tree.leaves(draws)[0].shape[:2]
        groups: Groups = defaultdict(dict)
        total, step = math.prod(lead), self._size * self._program.width
        for dtype, shapes in self._shapes.items():
            for (group, name), shape in shapes.items():
                if group not in without:
                    groups[group][name] = np.empty((total, *shape), dtype)

        def rows_from(start: int) -> Any:
            rows = np.unravel_index(
                np.minimum(np.arange(start, start + self._size), total - 1), lead
            )
            return prepare(jax.tree.map(lambda x: x[rows], draws))

        draws = jax.tree.map(np.asarray, draws)
        for wave in range(0, total, step):
            starts = range(wave, min(wave + step, total), self._size)
            results = self._program([(shared, rows_from(start)) for start in starts])
            for start, (vectors, _) in zip(starts, results):
                for dtype, shapes in self._shapes.items():
                    for (group, name), x in split(vectors[dtype][: total - start], shapes).items():
                        if group not in without:
                            groups[group][name][start : start + len(x)] = x
        by_chain = jax.tree.map(lambda x: x.reshape(*lead, *x.shape[1:]), dict(groups))
        return defaultdict(dict, by_chain | results[0][1])
