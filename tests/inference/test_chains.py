"""Second calls, saved coordinates, `min_ess` and interrupts, on one model that compiles once."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pytest
from arviz_stats.base import array_stats
from numpyro import sample

import reparam
from reparam import ReparamError
from reparam.progress import Progress
from tests import saved_models
from tests.helpers import KEY, assert_mean, compilations

pytestmark = pytest.mark.usefixtures("optimized")
Y = np.random.default_rng(0).normal(300, 7, (20, 2))
PRIOR = {"mean": 250.0}


def means(y):
    mu = sample("mu", dist.Normal(PRIOR["mean"], 9).expand([2]))
    sample("y", dist.Normal(mu, y.std()), obs=y)


def nuts(model=means, y=Y, key=KEY, **options):
    return reparam.nuts(key, model, model_args=(y,), progress_bar=False, **options)


def assert_exact(tree, y):
    precision = 1 / 81 + len(y) / y.var()
    mean = (PRIOR["mean"] / 81 + y.sum(0) / y.var()) / precision
    assert tree.attrs["healthy"]
    for standard in ((tree["posterior"]["mu"].values - mean) * precision**0.5).T:
        assert_mean(standard.T, 0)
        assert_mean(standard.T**2, 1)


def test_new_keys_data_and_globals_compile_nothing_and_are_never_stale(monkeypatch):
    first = nuts()
    monkeypatch.setitem(PRIOR, "mean", -40.0)
    with compilations() as compiled:
        second = nuts(y=Y / 3 - 20, key=np.array([1, 2], np.uint32))
    assert not compiled
    assert_exact(second, Y / 3 - 20)
    monkeypatch.undo()
    assert_exact(first, Y)
    np.testing.assert_array_equal(nuts()["posterior"]["mu"], first["posterior"]["mu"])


@pytest.fixture(scope="module")
def tuned():
    return reparam.tune(KEY, means, model_args=(Y,), progress_bar=False)


def test_a_tuned_model_is_not_tuned_again(tuned):
    nuts()
    with compilations() as compiled:
        tree = nuts(tuned)
    assert not compiled
    assert_exact(tree, Y)
    assert tree.attrs["warmup_gradients"] < tuned.report.warmup_gradients / 4
    assert np.allclose(tree["sample_stats"]["step_size"], tuned.report.step_size)
    w = tuned.coordinates.unwhiten(tree["coordinates"]["tuned"].values[0])[0]
    np.testing.assert_allclose(w, tree["posterior"]["mu"][0], 1e-6)


def test_saved_coordinates_with_a_hundred_times_the_rows(tuned, tmp_path):
    more = np.random.default_rng(1).normal(310, 7, (2000, 2))
    tuned.save(tmp_path / "tuned")
    tree = nuts(reparam.load(tmp_path / "tuned", means, model_args=(more,)), more)
    assert_exact(tree, more)
    assert tree["sample_stats"]["step_size"].max() < tuned.report.step_size / 4


@pytest.mark.slow
def test_saved_coordinates_do_not_hide_a_mode():
    def model(weight):
        x = sample("x", dist.Normal(0, 10))
        sample("y", dist.Normal(weight * abs(x) + (1 - weight) * x, 0.1), obs=5.0)

    with pytest.warns(UserWarning, match="several modes"):
        nuts(reparam.tune(KEY, model, model_args=(0.0,), progress_bar=False), 1.0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["banana_2", "nested_1"])
def test_files_of_earlier_releases_are_sampled_as_they_are(name):
    model = saved_models.banana if "banana" in name else saved_models.noisy_groups
    tuned = reparam.load(Path(__file__).parents[1] / "data" / f"{name}.npz", model)
    tree = reparam.nuts(KEY, tuned, progress_bar=False)
    assert tree.attrs["healthy"]
    assert tree.attrs["tuning"] == repr(tuned)


def test_min_ess():
    tree = nuts(num_samples=200, min_ess=3000)
    draws = np.moveaxis(tree["posterior"]["mu"].values, -1, 0)
    assert 3000 <= array_stats.ess(draws, method="tail", prob=(0.05, 0.95)).min() < 6000
    assert array_stats.ess(draws).min() >= 3000
    assert tree["log_likelihood"].sizes["draw"] == tree["sample_stats"].sizes["draw"] > 200
    assert_exact(tree, Y)
    assert nuts(num_samples=200, min_ess=100)["posterior"].sizes["draw"] == 200
    with pytest.warns(UserWarning, match=r"at 'mu\[.\]', short of min_ess.*max_samples"):
        tree = nuts(num_samples=200, min_ess=1e5, max_samples=333)
    assert (tree["posterior"].sizes["draw"], tree.attrs["healthy"]) == (333, 0)


@pytest.mark.parametrize("options", [{"min_ess": 0}, {"min_ess": "a"}, {"max_samples": 10}])
def test_bad_limits(options):
    with pytest.raises(ReparamError, match=next(iter(options))):
        nuts(**options)


@pytest.mark.parametrize(
    ("options", "kept"), [({}, 300), ({"num_samples": 200, "min_ess": 1e4}, 300)]
)
def test_an_interrupt_keeps_the_draws_so_far(options, kept, monkeypatch):
    chunks = []

    def advance(bar, count):
        chunks.extend([count] * hasattr(bar, "sampling"))
        if sum(chunks) > kept:
            raise KeyboardInterrupt

    whole = nuts(num_samples=options.get("num_samples", 1000))
    monkeypatch.setattr(Progress, "set_description", lambda bar, text: setattr(bar, text, True))
    monkeypatch.setattr(Progress, "advance", advance)
    with pytest.warns(UserWarning, match=f"interrupted after {kept} draws"):
        tree = nuts(**options)
    assert (whole.attrs["interrupted"], tree.attrs["interrupted"]) == (0, 1)
    assert tree["log_likelihood"].sizes["draw"] == kept
    np.testing.assert_array_equal(
        tree["posterior"]["mu"][:, :200], whole["posterior"]["mu"][:, :200]
    )
    kept = 0
    with pytest.raises(KeyboardInterrupt):
        nuts()


def test_many_chains_start_from_a_few_that_were_tuned():
    tree = nuts(num_chains=30, num_samples=100)
    assert len(set(tree["posterior"]["mu"].values[:, 0, 0])) == 30
    assert_exact(tree, Y)


@pytest.mark.slow
def test_a_second_process_compiles_nothing(tmp_path):
    code = (
        "import sys, jax, reparam; from tests.helpers import *; events = [];"
        "jax.monitoring.register_event_listener(lambda event, **_: events.append(event));"
        "model = reparam.apply(schools, {'tau': 'precision_to_scale'});"
        "reparam.nuts(KEY, model, model_args=(EFFECTS + float(sys.argv[1]),), progress_bar=False);"
        "print(sum(event.endswith('cache_misses') for event in events))"
    )
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def misses(seed):
        settings = os.environ | cache | {"PYTHONHASHSEED": seed}
        command, root = [sys.executable, "-c", code, seed], Path(__file__).parents[2]
        return int(subprocess.check_output(command, env=settings, cwd=root))

    assert misses("1") > 0
    assert misses("2") == 0
