"""Timing that is fair between rivals on a noisy machine."""

import time

import jax
import numpy as np


def race(*calls, seconds=2.0):
    """Each call's median time in seconds, taking turns so that drift affects all alike."""
    for call in calls:
        jax.block_until_ready(call())
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        times.append([once(call) for call in calls])
    return np.median(times, 0)


def once(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start
