"""Burr as it starts in this environment, where it imports the other libraries that it finds."""

import burr.core  # noqa: F401

from tests.benchmarks.systems.burr import concurrent, loop

__all__ = ["concurrent", "loop"]
