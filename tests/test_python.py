"""Models that use deferred annotations, lazy imports and frozen dicts."""

import importlib
import sys

import numpy as np
import pytest

import reparam
from tests.helpers import KEY, close

SOURCE = """
from typing import TYPE_CHECKING

lazy import numpy as np
lazy import numpyro
lazy import numpyro.distributions as dist

if TYPE_CHECKING:
    from jax import Array


def model(data: frozendict[str, Array]) -> None:
    power = numpyro.sample("power", dist.Uniform(0.5, 2))
    numpyro.sample("y", dist.Normal(1, 2), obs=np.abs(data["y"]) ** power)
"""
DATA = frozendict(y=np.array([0.5, 1.5, 4.0]))


@pytest.fixture
def model(tmp_path, monkeypatch):
    (tmp_path / "users_script.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("users_script").model
    del sys.modules["users_script"]


def test_audit_follows_the_data(model):
    assert reparam.audit(KEY, model, model_args=(DATA,)).status == "faulty"


def test_arguments_are_checked(model):
    with pytest.raises(reparam.ReparamError, match="cannot take these arguments"):
        reparam.find_map(KEY, model)


@pytest.mark.slow
def test_arguments_are_named(model, tmp_path):
    reparam.tune(KEY, model, model_args=(DATA,), progress_bar=False).save(tmp_path / "tuned")
    tuned = reparam.load(tmp_path / "tuned", model)
    tree = reparam.nuts(KEY, tuned, model_args=(DATA,), progress_bar=False)
    close(tree["constant_data"]["data.y"], DATA["y"])
