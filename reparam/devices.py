"""Running one compiled function on many inputs, over every core or device."""

import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reparam.errors import ReparamError


class Spread:
    """`fn`, traced now and compiled once in the background, for arguments shaped like `example`.

    With several devices, in one process or many, each takes a share of the calls. With one, under
    `jax.default_device`, or if `local`, threads share it. Every process must make the same calls,
    and gets every result. `effort` is XLA's optimization level: 0 compiles fastest.
    """

    def __init__(
        self, fn: Callable, *example: Any, local: bool = False, effort: int | None = None
    ) -> None:
        self._fn = fn
        self._x64 = jax.numpy.result_type(float) == np.float64
        self._device = jax.config.values["jax_default_device"]
        self._devices = 1 if local or self._device is not None else jax.device_count()
        self._options = {} if effort is None else {"xla_backend_optimization_level": effort}
        self._example = jax.tree.map(jax.typeof, example)
        self._compiled: Any = None
        if self._devices == 1:
            self._start(jax.jit(fn).lower(*self._cast(example)))

    @cached_property
    def width(self) -> int:
        """How many calls run at once."""
        import joblib

        # Unlike the standard library before 3.13, this heeds CPU affinity and containers' quotas.
        return self._devices if self._devices > 1 else joblib.cpu_count()

    def _cast(self, arguments: tuple) -> tuple:
        return jax.tree.map(lambda x, like: np.asarray(x, like.dtype), arguments, self._example)

    def _in_context(self, work: Callable, *args: Any) -> Any:
        # What a context manager sets does not reach other threads by itself.
        with jax.enable_x64(self._x64), jax.default_device(self._device):
            return work(*args)

    def _start(self, lowered: Any) -> None:
        pool = ThreadPoolExecutor(1)
        self._compiled = pool.submit(self._in_context, lowered.compile, self._options)
        pool.shutdown(wait=False)

    def __call__(self, calls: Sequence[tuple]) -> list[Any]:
        """The result of each call, as NumPy arrays."""
        calls = [self._cast(arguments) for arguments in calls]
        if self._devices > 1:
            return self._over_devices(calls)
        compiled = self._compiled.result()

        def run(arguments: tuple) -> Any:
            return self._in_context(lambda: jax.device_get(compiled(*arguments)))

        if len(calls) == 1:
            return [run(calls[0])]
        with ThreadPoolExecutor(self.width) as pool:
            return list(pool.map(run, calls))

    def _over_devices(self, calls: list[tuple]) -> list[Any]:
        mesh, split = Mesh(np.array(jax.devices()), ("calls",)), PartitionSpec("calls")
        sharding = NamedSharding(mesh, split)

        def place(*parts: np.ndarray) -> jax.Array:
            whole = np.stack(parts)
            return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

        def one(arguments: tuple) -> Any:
            result = self._fn(*jax.tree.map(lambda x: x[0], arguments))
            return jax.tree.map(lambda x: x[None], result)

        if jax.process_count() > 1:
            digest = np.uint32(zlib.crc32(b"".join(x.tobytes() for x in jax.tree.leaves(calls))))
            if np.ptp(multihost_utils.process_allgather(digest)):
                raise ReparamError(
                    "the processes disagree about their work. Give them all the same key, model "
                    "and data, and the same hardware and package versions."
                )
        results = []
        for start in range(0, len(calls), self._devices):
            wave = calls[start : start + self._devices]
            stacked = jax.tree.map(place, *wave, *[wave[-1]] * (self._devices - len(wave)))
            if self._compiled is None:
                each = jax.shard_map(
                    one, mesh=mesh, in_specs=(split,), out_specs=split, check_vma=False
                )
                self._start(jax.jit(each).lower(stacked))
            output = multihost_utils.process_allgather(self._compiled.result()(stacked), tiled=True)
            results += [jax.tree.map(lambda x, i=i: x[i], output) for i in range(len(wave))]
        return results
