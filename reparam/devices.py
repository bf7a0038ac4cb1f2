"""Running one function on many inputs, in the way that suits the hardware."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
lazy import joblib

from reparam.errors import ReparamError
from reparam.programs import Effort, Program

_ROWS_AT_ONCE = 256


def on_accelerator() -> bool:
    """Whether programs run on a GPU or the like, where many rows cost little more than one."""
    device = jax.config.values["jax_default_device"] or jax.default_backend()
    return getattr(device, "platform", device) != "cpu"


@contextmanager
def full_precision() -> Iterator[None]:
    """Multiply matrices in all of float32's digits, unless the user has chosen a precision.

    By default an accelerator keeps about three, which makes a log density too rough to sample.
    """
    precision = jax.config.values["jax_default_matmul_precision"]
    # On a CPU a change would only make JAX trace and compile its own functions again.
    with jax.default_matmul_precision(precision or ("highest" if on_accelerator() else None)):
        yield


def map_rows(fn: Callable, rows: Any) -> Any:
    """`fn` of each row: in turn on a CPU, which bounds the memory, and otherwise many at once."""
    return jax.lax.map(fn, rows, batch_size=_ROWS_AT_ONCE if on_accelerator() else None)


class Threads:
    """Runs a program's calls side by side, one on each core that the process may use."""

    def __init__(self, program: Program) -> None:
        # Unlike `os.process_cpu_count`, this heeds a container's quota.
        self.program, self.width = program, joblib.cpu_count()
        self._pool = ThreadPoolExecutor(self.width)

    def __call__(self, calls: Sequence[tuple]) -> list[Any]:
        """The result of each call, in NumPy arrays."""
        if len(calls) == 1:
            return [self.program(*calls[0])]
        return list(self._pool.map(lambda arguments: self.program(*arguments), calls))


class Stacked:
    """Runs `width` calls as one program: vectorized on each device, and split between `devices`.

    The first `shared` arguments are the same in all calls. Every process must make the same
    calls, and gets every result.
    """

    def __init__(
        self, fn: Callable, example: tuple, devices: list, each: int, shared: int, effort: Effort
    ) -> None:
        self.width, self._shared = each * len(devices), shared
        self._types = jax.tree.map(jax.typeof, example)
        self._mesh = Mesh(np.array(devices), ("calls",))

        def on_one_device(common: tuple, own: tuple) -> Any:
            if each > 1:
                return jax.vmap(lambda row: fn(*common, *row))(own)
            # Vectorizing would make every branch run.
            result = fn(*common, *jax.tree.map(lambda x: x[0], own))
            return jax.tree.map(lambda x: x[None], result)

        split = PartitionSpec("calls")
        whole = jax.shard_map(
            on_one_device,
            mesh=self._mesh,
            in_specs=(PartitionSpec(), split),
            out_specs=split,
            check_vma=False,
        )
        self.program = Program(whole, *self._stack([example]), effort=effort)

    def _stack(self, wave: Sequence[tuple]) -> tuple[tuple, tuple]:
        def place(whole: np.ndarray, *axes: str) -> jax.Array:
            sharding = NamedSharding(self._mesh, PartitionSpec(*axes))
            return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

        shared, padded = self._shared, [*wave, *[wave[-1]] * (self.width - len(wave))]
        common = jax.tree.map(
            lambda like, x: place(np.asarray(x, like.dtype)), self._types[:shared], wave[0][:shared]
        )
        return common, jax.tree.map(
            lambda like, *rows: place(np.array(rows, like.dtype), "calls"),
            self._types[shared:],
            *(arguments[shared:] for arguments in padded),
        )

    def __call__(self, calls: Sequence[tuple]) -> list[Any]:
        """The result of each call, in NumPy arrays."""
        if jax.process_count() > 1:
            _require_agreement(calls)
        results = []
        for start in range(0, len(calls), self.width):
            wave = calls[start : start + self.width]
            output = self.program.on_device(*self._stack(wave))
            gather = multihost_utils.process_allgather if jax.process_count() > 1 else None
            output = gather(output, tiled=True) if gather else jax.device_get(output)
            results += [jax.tree.map(lambda x, i=i: x[i], output) for i in range(len(wave))]
        return results


def _require_agreement(calls: Sequence[tuple]) -> None:
    content = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(calls))
    if np.ptp(multihost_utils.process_allgather(np.uint32(zlib.crc32(content)))):
        raise ReparamError(
            "the processes disagree about their work. Give them all the same key, model "
            "and data, and the same hardware and package versions."
        )


def spread(
    fn: Callable, *example: Any, count: int = 1, shared: int = 0, effort: Effort = Effort.FULL
) -> Threads | Stacked:
    """Start compiling `fn` for lists of about `count` calls, with arguments like `example`.

    `shared` is as in `Stacked`.
    """
    chosen = jax.config.values["jax_default_device"]
    if not on_accelerator() and (chosen is not None or jax.process_count() == 1):
        return Threads(Program(fn, *example, effort=effort))
    devices = jax.devices(chosen) if isinstance(chosen, str | None) else [chosen]
    each = -(-count // len(devices)) if on_accelerator() else 1
    return Stacked(fn, example, devices, each, shared, effort)
