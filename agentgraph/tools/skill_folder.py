"""One skill on disk: its `SKILL.md`, and the files beside it that a model may read."""

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from agentgraph.errors import AgentGraphWarning, GraphError
from agentgraph.support.text import visible
from agentgraph.tools.skill_manifest import parse_manifest

MANIFEST = "SKILL.md"
MAX_FILE_BYTES = 1_000_000
MAX_DEPTH = 6
_NAME = re.compile(r"[^\x00-\x1f\x7f-\x9f]{1,128}")


class SkillFolder:
    """A skill's `name`, `description` and `body`, read once, and its files, read on demand.

    Raises OSError or ValueError if it cannot be loaded.
    """

    def __init__(self, manifest: Path) -> None:
        self.root = manifest.parent.resolve()
        self._manifest = manifest.name
        # Tools that keep dotfiles link each file. A link to any other file could leak that one.
        if manifest.is_symlink() and manifest.resolve().name.lower() == MANIFEST.lower():
            text = _text_of(manifest.resolve(), manifest.name)
        else:
            text = self.read(manifest.name)
        name, self.description, self.body, self.is_listed = parse_manifest(text)
        self.folder_name = visible(Path(os.path.abspath(manifest)).parent.name)  # noqa: PTH100
        self.name = visible(name) if _NAME.fullmatch(name) else self.folder_name

    def read(self, path: str) -> str:
        """The text of the file at `path`, which is relative to the folder."""
        file = self._inside(self.root / path)
        if file is None or Path(path).is_absolute():
            raise PermissionError(f"{path} is hidden, or leads outside the skill's folder.")
        return _text_of(file, path)

    def files(self) -> Iterator[str]:
        """The paths of the other files, in the same order on every machine."""
        for folder, folders, names in os.walk(self.root):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for name in sorted(names):
                path = Path(folder, name)
                if path != self.root / self._manifest and self._inside(path) and path.is_file():
                    yield path.relative_to(self.root).as_posix()

    def _inside(self, path: Path) -> Path | None:
        """Where `path` ends up after `..` and links, unless that is outside or hidden (`.env`)."""
        real = Path(os.path.realpath(path))
        # After a loop of links, `realpath` leaves the rest of a path unresolved.
        if not real.is_relative_to(self.root) or Path(os.path.realpath(real)) != real:
            return None
        parts = real.relative_to(self.root).parts
        return None if any(part.startswith(".") for part in parts) else real


def _text_of(file: Path, path: str) -> str:
    if not file.is_file():  # nor a pipe, which would be read for ever
        raise FileNotFoundError(f"The skill has no file {path}.")
    if file.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes. Split it up.")
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. If it is text, save it as UTF-8.") from None


def find_manifests(folder: Path) -> list[Path]:
    """The manifest of the skill that `folder` is, or else of those below it, the nearest first."""
    if not folder.is_dir():
        raise GraphError(f"{folder} is not a folder. Give the folder that holds a {MANIFEST}.")
    manifests, level, seen = [], [folder], set[Path]()
    for _ in range(MAX_DEPTH + 1):
        folders, level = level, []
        for one in folders:
            if (real := one.resolve()) in seen:
                continue
            seen.add(real)
            try:
                paths = sorted(one.iterdir())
            except OSError as error:
                warn(f"Cannot look for skills in {one}: {error.strerror}.")
                continue
            # Any letter case, so that a skill written on Windows or macOS also loads on Linux.
            if own := [path for path in paths if path.name.lower() == MANIFEST.lower()]:
                manifests.append(own[0])
            else:
                level += filter(_may_hold_skills, paths)
    if not manifests:
        raise GraphError(
            f"There is no {MANIFEST} in {folder} or in the folders below it. "
            "Give a skill's folder, or a folder above it."
        )
    return manifests


def _may_hold_skills(path: Path) -> bool:
    return not path.name.startswith(".") and path.name != "node_modules" and os.path.isdir(path)  # noqa: PTH112


def warn(message: str) -> None:
    """Tell of a skill that is left out."""
    warnings.warn(visible(message), AgentGraphWarning, stacklevel=1)
