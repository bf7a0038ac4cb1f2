"""Giving freed memory back to the system."""

import ctypes
import platform


def release_memory() -> None:
    """glibc keeps what a warm-up has freed, which for a large model is as much as its draws."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
