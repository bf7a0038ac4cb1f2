import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend.backend import get_backend

from reparam import programs
from reparam.programs import Replay, fingerprint, run_once
from tests.helpers import close, compilations


def test_other_data_and_scalars_reuse_the_code_and_give_their_own_result():
    def fit(y):
        return run_once(lambda x: jnp.sin(x * y.mean()) @ (y - y[0]), np.ones(3))

    fit(np.array([1.5, 2.25, 4.0]))
    with compilations() as compiled:
        found = fit(y := np.array([0.3, -7.0, 9.1]))
    close(found, np.sin(y.mean()) * (y - y[0]).sum())
    assert not compiled


@settings(max_examples=15)
@given(st.sampled_from([0.0, -0.0, 1.0, 2.0, 3.0, -3.0, 1e-30, np.inf]), st.integers(1, 3))
def test_what_stays_in_the_code_is_never_stale(scalar, count):
    def step(x, _):
        return x + scalar, None

    def fn(x):
        return (
            jax.lax.scan(step, x, length=count)[0],
            x**count / scalar,
            jax.jit(lambda: x * scalar)(),
        )

    with np.errstate(all="ignore"):
        close(
            run_once(fn, 1.5), (1.5 + count * scalar, 1.5**count / np.float64(scalar), 1.5 * scalar)
        )


def test_a_callback_is_not_taken_for_another():
    def through(fn):
        return run_once(lambda x: jax.pure_callback(fn, jax.typeof(x), x), np.float32(3))

    close([through(np.sqrt), through(np.square)], [3**0.5, 9])


def test_unused_arguments_do_not_shift_the_others():
    assert [run_once(lambda *x, i=i: 3 * x[i], 5.0, 7.0) for i in (0, 1)] == [15, 21]


def test_old_programs_are_freed():
    def live_after(sizes):
        for size in sizes:
            run_once(jnp.negative, np.zeros(size))
        gc.collect()
        return len(get_backend().live_executables())

    full = live_after(range(1234, 1234 + programs._KEPT_PROGRAMS))
    assert live_after(range(2345, 2350)) <= full


@pytest.mark.parametrize("change", ["array", "scalar", "code"])
def test_the_fingerprint_follows_everything(change):
    def of(array=1.0, scalar=3.0, code=jnp.sin):
        return fingerprint(lambda x: code(x) * np.full(2, array) + scalar, 0.0)

    assert of() == of()
    assert of() != of(**{change: jnp.cos if change == "code" else 7.0})


def test_a_replay_keeps_dtypes(tolerance):
    def fn(x):
        return {"half": x.astype(np.float16) * 0.1, "own": x * 0.1, "count": 3}

    x = jnp.arange(3.0)
    for name, found in Replay(fn, x)(x).items():
        assert jnp.result_type(found) == jnp.result_type(fn(x)[name])
        close(found, fn(x)[name], tolerance)
