"""The number of devices is fixed when JAX starts, so these tests start new processes."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC

import reparam
from reparam import devices, flows
from reparam.devices import spread
from tests.helpers import KEY, assert_mean, schools, trace


def run(*argument_lists):
    with ExitStack() as stack:
        processes = []
        for arguments in argument_lists:
            command = [sys.executable, "-m", "tests.on_devices", *arguments]
            process = subprocess.Popen(
                command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        # The processes wait for each other, so read them all at once.
        with ThreadPoolExecutor() as pool:
            outputs = list(pool.map(lambda process: process.communicate(timeout=300)[0], processes))
        return [json.loads(output.splitlines()[-1]) for output in outputs]


def check(result):
    assert_mean(result["nuts"], 3.0)
    assert len({chain[0] for chain in result["nuts"]}) == 4
    assert len(result["ranks"]) == 100
    assert result["calibrated"]


@pytest.mark.slow
def test_several_devices():
    (result,) = run([])
    check(result)
    assert result["devices"] == [0, 1, 2, 0]
    assert_mean(result["parallel"], 3.0)
    assert_mean(result["kernel"], 3.0)
    assert len({chain[0] for chain in result["kernel"]}) == 3
    assert result["default_device"] == 2
    assert_mean(result["nuts_there"], 3.0)


@pytest.mark.slow
def test_two_processes():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    first, second = run([address, "0"], [address, "1"])
    check(first)
    assert first["devices"] == [0, 1, 0, 1]
    assert first == second


def test_importing_leaves_settings_and_slow_packages_alone():
    code = (
        "import sys, jax, numpyro; before = dict(jax.config.values); import reparam;"
        "assert before == dict(jax.config.values);"
        "assert not {'matplotlib', 'xarray', 'optax'} & set(sys.modules);"
        "jax.config.update('jax_num_cpu_devices', 2); print(jax.device_count())"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1]).strip()
        == b"2"
    )


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_threads_heed_cpu_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert spread(lambda x: x, 0.0).width == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("chains", [4, pytest.param(200, marks=pytest.mark.slow)])
def test_one_accelerator_runs_all_chains_as_one_program(chains, monkeypatch):
    widths, run = [], devices.Stacked.__call__

    def spy(self, calls):
        widths.append((len(calls), self.width))
        return run(self, calls)

    monkeypatch.setattr(devices, "on_accelerator", lambda: True)
    monkeypatch.setattr(devices.Stacked, "__call__", spy)
    tree = reparam.nuts(KEY, schools, num_chains=chains, num_samples=500, progress_bar=False)
    scale = tree["posterior"]["tau"].values ** -0.5
    assert (chains, chains) in widths
    assert tree.attrs["healthy"]
    assert len(set(scale[:, 0])) == chains
    assert_mean(scale, 5.420)


def precision():
    return jax.config.values["jax_default_matmul_precision"]


def mcmc(model):
    chains = MCMC(reparam.NUTS(model), num_warmup=5, num_samples=5, progress_bar=False)
    chains.run(KEY)
    return chains


def tuned_run(model):
    reparam.predict(KEY, model, reparam.nuts(KEY, model, progress_bar=False))
    trace(reparam.tune(KEY, model, progress_bar=False))


USES = {
    "nuts": tuned_run,
    "NUTS": lambda model: (reparam.to_arviz(chains := mcmc(model)), reparam.diagnose(chains)),
    "vi": lambda model: reparam.vi(KEY, model, progress_bar=False),
    "AutoFlow": lambda model: trace(reparam.AutoFlow(model)),
    "find_map": lambda model: reparam.find_map(KEY, model),
    "audit": lambda model: reparam.audit(KEY, model),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "use", [pytest.param(n, marks=[] if n == "find_map" else pytest.mark.slow) for n in USES]
)
def test_an_accelerator_runs_models_in_full_precision(use, monkeypatch):
    seen = set()

    def model():
        seen.add(precision())
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=1.0)

    monkeypatch.setattr(devices, "on_accelerator", lambda: True)
    USES[use](model)
    assert seen == {"highest"}
    assert precision() is None


def test_an_accelerator_maps_in_full_precision(monkeypatch):
    monkeypatch.setattr(devices, "on_accelerator", lambda: True)
    stack = reparam.Stack(
        reparam.Linear(np.tri(2)), flows.TriangularLinear(2), flows.Householder(KEY, 2),
        flows.SplineCoupling(KEY, 2), flows.MaskedAutoregressive(KEY, 2),
    )  # fmt: skip

    def model():
        numpyro.sample("a", dist.MultivariateNormal(np.ones(2), np.eye(2)))
        numpyro.sample("b", dist.MatrixNormal(np.ones((2, 2)), np.eye(2), np.eye(2)))

    def maps(x):
        sampled = reparam.apply(model, dict.fromkeys("ab", "non_centered"))
        values = [site["value"].sum() for site in trace(sampled).values()]
        inverse = reparam.PrecisionToCovariance()(jax.numpy.diag(x))
        return (stack(x) + stack.inv(x)).sum() + inverse.sum() + sum(values)

    code = jax.jit(jax.value_and_grad(maps)).lower(np.ones(2)).as_text()
    products = [line for line in code.splitlines() if "dot_general" in line]
    assert len(products) > 10
    assert all("HIGHEST" in line for line in products)


def test_the_users_own_precision_stays(monkeypatch):
    monkeypatch.setattr(devices, "on_accelerator", lambda: True)
    with jax.default_matmul_precision("tensorfloat32"), devices.full_precision():
        assert precision() == "tensorfloat32"
