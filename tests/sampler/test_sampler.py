import jax
import numpy as np

from reparam.sampler.sampler import Sampler
from reparam.target import Target
from reparam.target.starts import Starts
from reparam.tuning.settings import Settings
from reparam.tuning.stages import first_coordinates
from tests.helpers import close, schools


def test_a_tree_of_one_step_scores_each_point_even_beside_a_nan(x64):
    target = Target.of(schools)
    coordinates = first_coordinates(target, Settings())
    sampler = Sampler(Starts(target), coordinates, 2, 10, lambda count: None)
    w = np.random.default_rng(0).normal(size=(230, 10))
    w[[0, 57], 1] = np.nan, 1e300
    expected = jax.jit(jax.vmap(lambda w: coordinates.scores(target, w)))(w)
    rows = np.isfinite(expected.log_density_w)
    at_w, at_u = (
        sampler.score(coordinates, w, is_w=True),
        sampler.score(coordinates, np.array(expected.u)),
    )
    assert not np.isfinite(at_w.log_density_w[[0, 57]]).any()
    for found in (at_w, at_u):
        for ours, theirs in zip(found.take(rows), expected.take(rows)):
            close(ours, theirs, 1e-9)


def test_a_draw_with_no_finite_position_gives_way_to_the_one_before():
    target = Target.of(schools)
    coordinates = first_coordinates(target, Settings())
    sampler = Sampler(Starts(target), coordinates, 2, 10, lambda count: None)
    z, starts = np.random.default_rng(0).normal(size=(2, 3, 10)), np.ones((2, 10))
    whole = sampler.unconstrain(coordinates, z, starts)
    z[0, 1:, 1] = z[1, 0, 1] = np.nan
    u = sampler.unconstrain(coordinates, z, starts)
    close(u, [[whole[0, 0]] * 3, [starts[1], *whole[1, 1:]]])
