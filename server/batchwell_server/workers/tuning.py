"""Settings of the interpreter and the allocator for a process that turns out large arrays all day."""

import ctypes
import gc
import os
import platform

# glibc's `mallopt` parameters. Left alone, it hands every large array back to the kernel when it is freed,
# and faulting the pages in again took longer than filling them.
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
    # A chunk's records are many containers and no cycles.
    gc.set_threshold(20_000)
