"""An agent that reads the working folder freely, writes only with approval, and never leaves it."""

import os
import re
from fnmatch import fnmatch
from pathlib import Path

from agentgraph import Agent, tool

DEFAULT_INPUT = "Which files are in this folder?"
MOST_CHARACTERS = 20_000
MOST_NAMES = 200
PRIVATE_NAMES = (".*", "*.env", "*.env.*", "*.key", "*.pem", "id_*sa", "id_ed25519")


@tool(read_only=True)
def list_files(folder: str = ".") -> list[str]:
    """List the files in a folder. The working folder is "."."""
    entries = sorted(entry for entry in _inside(folder).iterdir() if _is_allowed(entry))
    names = [f"{entry.name}/" if entry.is_dir() else entry.name for entry in entries]
    left_out = len(names) - MOST_NAMES
    return names[:MOST_NAMES] + ([f"[and {left_out} more]"] if left_out > 0 else [])


@tool(read_only=True)
def read_file(path: str) -> str:
    """Read a text file."""
    with _inside(path).open(encoding="utf-8-sig") as file:
        text = file.read(MOST_CHARACTERS)
        return f"{text}\n[The rest is left out.]" if file.read(1) else text


@tool(requires_approval="always", idempotent=True)
def write_file(path: str, text: str) -> str:
    """Write text to a file, in the place of what it held."""
    file = _inside(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
    return f"Wrote {len(text)} characters to {path}."


def _inside(path: str) -> Path:
    if not _is_allowed(Path(path)):
        raise PermissionError(f"{path} is outside the working folder, or private.")
    return Path(os.path.realpath(path))


def _is_allowed(path: Path) -> bool:
    """Judge where a path really leads, so that `..` and links gain nothing."""
    root, real = Path.cwd().resolve(), Path(os.path.realpath(path))
    if not real.is_relative_to(root) or _is_private(path):
        return False
    # A link is left in a real path only after a loop of links.
    places = [place for place in (real, *real.parents) if root in place.parents]
    if any(place.is_symlink() or _is_private(place) for place in places):
        return False
    # A hard link may be a second name for any file, and reading a pipe would never end.
    return not real.exists() or real.is_dir() or (real.is_file() and real.stat().st_nlink == 1)


def _is_private(path: Path) -> bool:
    """Hidden files, keys, and the files of a run store, known by its folder of locks."""
    is_secret = path.name != ".." and any(fnmatch(path.name.lower(), p) for p in PRIVATE_NAMES)
    store = re.sub(r"-(wal|shm|journal|locks)$", "", path.name)
    return is_secret or (path.parent / f"{store}-locks").is_dir()


agent = Agent(
    "auto",
    "You help with the files in the working folder. Use your tools, with relative paths.",
    [list_files, read_file, write_file],
    name="files",
)
