"""The file format: a NumPy archive of arrays, with their structure in a JSON manifest."""

import json
import math
import os
import tempfile
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import Any

import jax
import numpy as np
from numpy.lib import format as npy
from numpyro.distributions import constraints

from reparam.errors import ReparamError
from reparam.migrations import Stored, migrated
from reparam.pytree import TAGGED, Frozen

FORMAT_VERSION = 6
# We write without compression. This many more bytes allow for a file that was zipped again.
_MOST_INFLATION = 2**28
_SIGNS_OF_DAMAGE = (
    zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, KeyError, TypeError,
    AttributeError, RuntimeError, SyntaxError, TokenError,
)  # fmt: skip
# NumPyro's constraints, by their public names, with the arguments of those that take some.
_CONSTRAINTS = {
    "greater_than": ("lower_bound",), "greater_than_eq": ("lower_bound",),
    "less_than": ("upper_bound",), "less_than_eq": ("upper_bound",),
    "interval": ("lower_bound", "upper_bound"), "open_interval": ("lower_bound", "upper_bound"),
    "independent": ("base_constraint", "reinterpreted_batch_ndims"), "zero_sum": ("event_dim",),
}  # fmt: skip
_FIXED_CONSTRAINTS = {
    name: value
    for name, value in vars(constraints).items()
    if isinstance(value, constraints.Constraint) and not name.startswith("_")
}
PathLike = str | os.PathLike[str]


def _encode(node: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        name = f"array_{len(arrays)}"
        arrays[name] = np.asarray(node)
        return {"array": name}
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if isinstance(node, tuple):
        return [_encode(item, arrays) for item in node]
    if isinstance(node, dict):
        return {"dict": {key: _encode(item, arrays) for key, item in node.items()}}
    for tag, cls in TAGGED.items():
        if type(node) is cls:
            return {"class": tag, "fields": _encode(vars(node), arrays)}
    for name, fixed in _FIXED_CONSTRAINTS.items():
        if node is fixed:
            return {"constraint": name}
    for name, fields in _CONSTRAINTS.items():
        if type(node) is getattr(constraints, name):
            return {"constraint": name, "of": [_encode(getattr(node, f), arrays) for f in fields]}
    raise ReparamError(
        f"cannot save a {type(node).__name__}: files hold data and never code. "
        "Save the flow or tuned model alone, and rebuild your own transforms in your script."
    )


def _arrays(archive: zipfile.ZipFile, budget: int) -> dict[str, np.ndarray]:
    """Every array, read only while the sizes that their headers declare fit in `budget` bytes."""
    arrays = {}
    for name in archive.namelist():
        with archive.open(name) as member:
            if npy.read_magic(member) != (1, 0):
                raise ValueError(f"{name} has an unknown header")
            shape, _, dtype = npy.read_array_header_1_0(member)
            if (budget := budget - abs(math.prod(shape)) * max(dtype.itemsize, 1)) < 0:
                raise ValueError(f"{name} declares more data than the file holds")
            member.seek(0)
            arrays[name.removesuffix(".npy")] = npy.read_array(member, allow_pickle=False)
    return arrays


def _decode(node: Any, arrays: dict[str, np.ndarray], version: int) -> Any:
    if isinstance(node, list):
        return tuple(_decode(item, arrays, version) for item in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]]
    if (name := node.get("constraint")) in _CONSTRAINTS:
        return getattr(constraints, name)(*_decode(node["of"], arrays, version))
    if "constraint" in node:
        return _FIXED_CONSTRAINTS[node["constraint"]]
    if "dict" in node:
        return {key: _decode(item, arrays, version) for key, item in node["dict"].items()}
    return migrated(Stored(node["class"], _decode(node["fields"], arrays, version)), version)


def _build(node: Any) -> Any:
    if isinstance(node, Stored):
        cls = TAGGED[node.tag]
        if set(node.fields) != {*cls.field_names(static=True), *cls.field_names(static=False)}:
            raise ValueError(f"{node.tag} has the wrong fields")
        return cls.from_fields(**_build(node.fields))
    if isinstance(node, dict):
        return {key: _build(item) for key, item in node.items()}
    return tuple(map(_build, node)) if isinstance(node, tuple) else node


def write(path: PathLike, content: Frozen) -> None:
    """Write `content`. The file is replaced whole or not at all."""
    path = Path(path)
    arrays: dict[str, Any] = {}
    manifest = {"format": "reparam", "version": FORMAT_VERSION, "content": _encode(content, arrays)}
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / "draft"
            with draft.open("wb") as file:
                np.savez(file, manifest=json.dumps(manifest), **arrays)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise ReparamError(f"cannot write {path}: {error.strerror}. Check the path.") from error


def read(path: PathLike) -> Frozen:
    """Read what `write` wrote."""
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = _arrays(archive, os.path.getsize(path) + _MOST_INFLATION)
        manifest = json.loads(str(arrays["manifest"]))
        if (version := manifest["version"]) <= FORMAT_VERSION:
            return _build(_decode(manifest["content"], arrays, version))
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise ReparamError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except _SIGNS_OF_DAMAGE as error:
        raise ReparamError(
            f"{path} is damaged or was not saved by reparam ({error}). "
            "Restore it from a copy, or save it again."
        ) from error
    raise ReparamError(
        f"{path} has the newer format version {version}, and this release reads up to version "
        f"{FORMAT_VERSION}. Upgrade reparam."
    )
