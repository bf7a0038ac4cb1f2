"""The number of devices is fixed when JAX starts, so these tests start new processes."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import reparam
from reparam import devices
from reparam.devices import spread
from tests.helpers import KEY, assert_mean, schools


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
