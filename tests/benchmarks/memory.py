"""This process's resident memory in bytes, or NaN on a system without Linux's /proc."""

import ctypes
import gc
import math
from contextlib import suppress
from pathlib import Path


def resident():
    return _status("VmRSS")


def peak_resident():
    # getrusage would count the peak of the parent that forked this process.
    return _status("VmHWM")


def settle():
    """Give freed memory back to the system, so that reusing it shows, and forget the peak."""
    gc.collect()
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _status(field):
    status = Path("/proc/self/status")
    if not status.exists():
        return math.nan
    return int(status.read_text().partition(f"{field}:")[2].split()[0]) * 1024
