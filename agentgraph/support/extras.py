"""How to get an optional part's packages."""

import os
import re
import shlex
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path


def how_to_install(extra: str) -> str:
    """The end of an error's line: one command that adds `extra` to this interpreter.

    It never names agentgraph itself, because that name on PyPI is someone else's.
    """
    try:
        declared = metadata.requires("agentgraph") or []
    except metadata.PackageNotFoundError:
        declared = []
    marked = (line.partition("; extra == ") for line in declared)
    packages = [package for package, _, name in marked if name.strip("'\"") == extra]
    clone = f"{Path(__file__).parents[2]}[{extra}]"  # for one that is imported but not installed
    if find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    else:  # as in the environments that uv makes
        installer = ["uv", "pip", "install", "--python", sys.executable]
    return f"Run: {' '.join(map(_quoted, [*installer, *(packages or [clone])]))}"


def _quoted(word: str) -> str:
    if os.name != "nt":
        return shlex.quote(word)
    return word if re.fullmatch(r"[\w.:\\-]+", word) else f'"{word}"'
