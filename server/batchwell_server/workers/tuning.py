"""Tune the interpreter and the allocator for a process that keeps allocating large arrays."""

import ctypes
import gc
import os
import platform

# glibc's `mallopt` parameters. By default it returns every large array to the kernel when that is freed, and
# faulting the pages in again takes longer than filling them.
_ALLOCATOR = {
    -1: 128 << 20,  # M_TRIM_THRESHOLD
    -3: 32 << 20,  # M_MMAP_THRESHOLD
    -8: 1,  # M_ARENA_MAX
}


def tune_process() -> None:
    """Call it before numpy is imported."""
    # No stage multiplies matrices, and these threads would spin on every core while the server starts.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _ALLOCATOR.items():
            ctypes.CDLL(None).mallopt(parameter, value)
    # Collect garbage less often, since a chunk's records are many containers with no cycles.
    gc.set_threshold(20_000)
