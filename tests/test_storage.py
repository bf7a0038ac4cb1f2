import io
import json
import os
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import constraints

import reparam
from reparam import ReparamError, flows, storage
from tests import saved_models
from tests.flows.test_layers import LAYERS
from tests.helpers import close, logp, perturbed, schools

# Read before any test has registered its own.
BUILT_IN_NAMES = set(reparam.registered())


@pytest.fixture
def saved(tmp_path):
    flows.save(tmp_path / "flow", perturbed(flows.ElementwiseAffine(3)))
    return tmp_path / "flow"


def test_every_layer_round_trips(tmp_path):
    layers = [perturbed(make(3), 0.05) for make in LAYERS.values()]
    flow = reparam.Stack("precision_to_scale", "log", reparam.Affine(1, 2), layers, name="u")
    flows.save(tmp_path / "flow.npz", flow)
    loaded = reparam.load(tmp_path / "flow.npz")
    assert (loaded.name, loaded.label) == ("u", flow.label)
    run = jax.jit(lambda flow: flow.forward_and_log_det(jnp.array([0.5, 1.0, 2.0])))
    for ours, original in zip(run(loaded), run(flow)):
        np.testing.assert_array_equal(ours, original)


def test_damage_anywhere_is_noticed_or_harmless(saved):
    whole, original = saved.read_bytes(), flows.load(saved)
    damaged = [whole[:cut] for cut in (0, 10, len(whole) // 2, len(whole) - 30)]
    damaged += [
        whole[:i] + bytes([whole[i] ^ 0x55]) + whole[i + 1 :] for i in range(0, len(whole), 7)
    ]
    refused = 0
    for content in damaged:
        saved.write_bytes(content)
        try:
            loaded = flows.load(saved)
        except ReparamError as error:
            assert "damaged" in str(error)
            refused += 1
        else:
            close((loaded.loc, loaded.log_scale), (original.loc, original.log_scale), 0)
    assert refused > len(damaged) / 2


def test_a_newer_version(tmp_path):
    np.savez(
        tmp_path / "new.npz",
        manifest=json.dumps({"format": "reparam", "version": storage.FORMAT_VERSION + 1}),
    )
    with pytest.raises(ReparamError, match="Upgrade"):
        flows.load(tmp_path / "new.npz")


def test_pickles_are_never_read(tmp_path):
    np.savez(tmp_path / "pickled.npz", manifest=np.array({"version": 1}, object))
    with pytest.raises(ReparamError, match="damaged"):
        flows.load(tmp_path / "pickled.npz")


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    before = saved.read_bytes()
    with pytest.raises(ReparamError, match="never code"):
        flows.save(saved, reparam.Bijection(jnp.exp, jnp.log))

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ReparamError, match="No space"):
        flows.save(saved, flows.HeavyTails(2))
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_files_of_format_1_still_open():
    """The files were written by the first release, beside the values that it computed."""
    folder = Path(__file__).parent / "data"
    expected = json.loads((folder / "format_1.json").read_text())
    flow = flows.load(folder / "flow_1.npz")
    close(
        jax.jit(flows.FlowDistribution(flow).log_prob)(jnp.array([0.5, 1.0, 2.0])),
        expected["flow"],
        1e-3,
    )
    tuned = reparam.load(folder / "tuned_1.npz", schools)
    close(jax.jit(lambda z: logp(tuned, tuned=z))(jnp.linspace(-1, 1, 10)), expected["tuned"], 1e-3)
    assert "theta" in str(tuned.report)


@pytest.mark.parametrize("version", [1, 2])
def test_saved_factors_and_bends_keep_their_meaning(version):
    """Each file was written in its format, beside the value that was computed then."""
    folder = Path(__file__).parent / "data"
    expected = json.loads((folder / f"format_{version}.json").read_text())["nested"]
    tuned = reparam.load(folder / f"nested_{version}.npz", saved_models.noisy_groups)
    assert tuned.coordinates.blocks["top_effect"].observations.rates.any()
    close(jax.jit(lambda z: logp(tuned, tuned=z))(jnp.linspace(-2, 1, 17)), expected, 1e-4)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", ["every_structure", "banana"])
def test_every_block_and_a_flow_keep_their_density(name, version, tmp_path):
    folder, model = Path(__file__).parent / "data", getattr(saved_models, name)
    expected = json.loads((folder / f"format_{version}.json").read_text())[name]
    reparam.load(folder / f"{name}_{version}.npz", model).save(tmp_path / "again")
    tuned = reparam.load(tmp_path / "again", model)
    z = jnp.linspace(-2, 1, tuned.coordinates.layout.dim)
    close(jax.jit(lambda z: logp(tuned, tuned=z))(z), expected, 1e-4)


@pytest.mark.parametrize("shape", [(10**12,), (2**40, 2**40), (-(10**12),)])
def test_a_file_that_declares_a_huge_array(saved, shape):
    with zipfile.ZipFile(saved) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    header = io.BytesIO()
    fields = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(saved, "w") as archive:
        for name, content in (members | {"array_0.npy": header.getvalue()}).items():
            archive.writestr(name, content)
    with pytest.raises(ReparamError, match="declares more data"):
        flows.load(saved)


def test_every_transform_that_holds_only_data(tmp_path):
    names = BUILT_IN_NAMES - {"abs", "square"}
    positive_plane = constraints.independent(constraints.greater_than(np.array([1.0, 2.0])), 1)
    stack = [
        *sorted(names),
        reparam.BoxCox(0.3),
        reparam.Linear(np.tri(3)),
        reparam.NonCentered([0, 0.5]),
        reparam.Shrinkage([1.0, -2.0], [0.5, 4.0]),
        reparam.OffsetMultiplier(1.0, [2.0, 3.0]),
        reparam.PartialAutocorrelation(truncate=True).inv,
        reparam.Unconstrain(positive_plane),
        reparam.Unconstrain(constraints.corr_cholesky),
    ]
    for transform in map(reparam.Stack, stack):
        flows.save(tmp_path / "saved", transform)
        assert flows.load(tmp_path / "saved") == transform


def test_non_centered_from_before_it_had_weights():
    loaded = flows.load(Path(__file__).parent / "data" / "stack_3.npz")
    assert loaded == reparam.Stack("non_centered", reparam.Affine(1, 2), name="u")
