"""The file format: a NumPy archive of arrays, with their structure in a JSON manifest."""

import json
import os
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from reparam.errors import ReparamError
from reparam.pytree import Frozen

FORMAT_VERSION = 2
PathLike = str | os.PathLike[str]


def _own_classes(base: type[Frozen] = Frozen) -> Iterator[type]:
    for cls in base.__subclasses__():
        if cls.__module__.startswith("reparam."):
            yield cls
            yield from _own_classes(cls)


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
    if type(node) in _own_classes():
        return {"class": type(node).__name__, "fields": _encode(vars(node), arrays)}
    raise ReparamError(
        f"cannot save a {type(node).__name__}: files hold data and never code. "
        "Save the flow or tuned model alone, and rebuild your own transforms in your script."
    )


def _migrated(name: str, fields: dict[str, Any], version: int) -> dict[str, Any]:
    if version < 2 and name == "Evidence":
        # Its mean was linear in every input, and its factors all added variances.
        straight = np.zeros_like(fields["rates"][0])
        powers = -np.ones_like(fields["shares"])
        return fields | {"bends": straight, "limits": straight, "powers": powers}
    return fields


def _decode(node: Any, arrays: Any, classes: dict[str, Any], version: int) -> Any:
    if isinstance(node, list):
        return tuple(_decode(item, arrays, classes, version) for item in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]]
    if "dict" in node:
        return {key: _decode(item, arrays, classes, version) for key, item in node["dict"].items()}
    cls, fields = classes[node["class"]], _decode(node["fields"], arrays, classes, version)
    fields = _migrated(node["class"], fields, version)
    if set(fields) != {*cls.field_names(static=True), *cls.field_names(static=False)}:
        raise ValueError(f"{node['class']} has the wrong fields")
    return cls.from_fields(**fields)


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
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            manifest = json.loads(str(archive["manifest"]))
            if (version := manifest["version"]) <= FORMAT_VERSION:
                classes = {cls.__name__: cls for cls in _own_classes()}
                return _decode(manifest["content"], archive, classes, version)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise ReparamError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, KeyError, TypeError,
            RuntimeError) as error:  # fmt: skip
        raise ReparamError(
            f"{path} is damaged or was not saved by reparam ({error}). "
            "Restore it from a copy, or save it again."
        ) from error
    raise ReparamError(
        f"{path} has the newer format version {version}, and this release reads up to version "
        f"{FORMAT_VERSION}. Upgrade reparam."
    )
