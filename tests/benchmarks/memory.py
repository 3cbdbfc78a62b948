"""This process's resident memory in bytes, or NaN on a system without Linux's /proc."""

import math
from pathlib import Path


def resident():
    return _status("VmRSS")


def peak_resident():
    # getrusage would count the peak of the parent that forked this process.
    return _status("VmHWM")


def _status(field):
    status = Path("/proc/self/status")
    if not status.exists():
        return math.nan
    return int(status.read_text().partition(f"{field}:")[2].split()[0]) * 1024
