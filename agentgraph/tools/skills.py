"""Skills: instructions in folders, which a model loads when a task calls for them."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from agentgraph.errors import AgentGraphWarning, GraphError
from agentgraph.support.text import shorten, visible
from agentgraph.tools.tool import Tool

LOAD_SKILL = "load_skill"
PAGE_CHARACTERS = 16_000
MAX_LISTED_FILES = 100
_INTRODUCTION = (
    "You have skills: instructions for particular tasks. When a task fits one of these, "
    "first call load_skill with its name, then follow what it says."
)
MANIFEST = "SKILL.md"
MAX_FILE_BYTES = 1_000_000
MAX_DEPTH = 6
_NAME = re.compile(r"[^\x00-\x1f\x7f-\x9f]{1,128}")
MAX_DESCRIPTION_CHARACTERS = 4000
_FRONT_MATTER = re.compile(
    r"\s*---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$(.*)", re.DOTALL | re.MULTILINE
)
_FIELD = re.compile(r"""^["']?([\w-]+)["']?[ \t]*:(?!//)""", re.MULTILINE)
_COMMENT = re.compile(r"^#.*", re.MULTILINE)
_HTML_COMMENT = re.compile(r"\s*<!--.*?-->", re.DOTALL)


class Skills:
    """The skills in `folders`. Each is a folder with a `SKILL.md`, or holds such folders.

    A skill that cannot be loaded is left out with a warning. It is an error if none can be.

    Attributes:
        prompt: Each skill's name and description, for the system prompt.
        tools: `load_skill` and `read_skill_file`, which are read-only and need no approval.
    """

    def __init__(self, *folders: str | PathLike[str]) -> None:
        if not folders:
            raise GraphError('Skills needs at least one folder, as in Skills("skills").')
        self._skills: dict[str, _Skill] = {}
        problems, seen = [], set[Path]()
        for manifest in (
            m for folder in folders for m in _find_manifests(Path(folder).expanduser())
        ):
            if (root := manifest.parent.resolve()) not in seen:
                seen.add(root)
                try:
                    self._add(_Skill(manifest))
                except (OSError, ValueError, RuntimeError) as error:  # the last for a loop of links
                    problems.append(f"Cannot load the skill in {manifest}: {error}")
        if not self._skills:
            raise GraphError("\n".join(problems))
        for problem in problems:
            _warn(problem)
        entries = (f"- {skill.name}: {skill.description}" for skill in self._listed())
        self.prompt = "\n".join([_INTRODUCTION, *entries])
        self.tools: tuple[Tool[..., Any], ...] = (
            Tool(self._load, name=LOAD_SKILL, read_only=True),
            Tool(self._read, name="read_skill_file", read_only=True),
        )

    def __repr__(self) -> str:
        return f"<Skills {self._names()}>"

    def _add(self, skill: _Skill) -> None:
        # A skill that was copied from another often keeps its name, in a folder of its own.
        name = skill.name
        for candidate in (name, skill.folder_name):
            if self._skills.setdefault(candidate.casefold(), skill) is skill:
                skill.name = candidate
                return
        first = self._skills[name.casefold()]
        raise ValueError(f"the one in {first.root} has the name {name!r} too. Rename one.")

    def _listed(self) -> list[_Skill]:
        return [skill for skill in self._skills.values() if skill.is_listed]

    def _load(self, name: str) -> str:
        """Get a skill's instructions and the list of its files.

        Args:
            name: The skill's name.
        """
        skill = self._find(name)
        paths = list(islice(skill.files(), MAX_LISTED_FILES + 1))
        if not paths:
            return skill.body or skill.description
        if len(paths) > MAX_LISTED_FILES:
            paths[-1] = "[and more]"
        return "\n".join([skill.body, "", "Files that read_skill_file can read:", *paths]).lstrip()

    def _read(self, name: str, path: str, page: int = 1) -> str:
        """Read a text file that belongs to a skill.

        Args:
            name: The skill's name.
            path: The file's path within the skill's folder.
            page: Which page of a long file.
        """
        text = self._find(name).read(path)
        starts = range(0, len(text) or 1, PAGE_CHARACTERS)
        if not 1 <= page <= len(starts):
            raise ValueError(f"{path} has pages 1 to {len(starts)}.")
        part = text[starts[page - 1] :][:PAGE_CHARACTERS]
        return part if len(starts) == 1 else f"{part}\n[Page {page} of {len(starts)}.]"

    def _find(self, name: str) -> _Skill:
        if skill := self._skills.get(name.casefold()):
            return skill
        raise LookupError(f"There is no skill {name!r}. Use one of these: {self._names()}.")

    def _names(self) -> str:
        return ", ".join(skill.name for skill in self._listed())


class _Skill:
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
        name, self.description, self.body, self.is_listed = _parse_manifest(text)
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


def _find_manifests(folder: Path) -> list[Path]:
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
                _warn(f"Cannot look for skills in {one}: {error.strerror}.")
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


def _warn(message: str) -> None:
    """Warn of a skill that is left out."""
    warnings.warn(visible(message), AgentGraphWarning, stacklevel=1)


def _parse_manifest(text: str) -> tuple[str, str, str, bool]:
    """A `SKILL.md`'s name (or ""), description and body, and whether the prompt lists it.

    It is read as leniently as other agents do. Raises ValueError if it is unusable.
    """
    notice = _HTML_COMMENT.match(text)  # such as a licence
    parts = _FRONT_MATTER.match(text, notice.end() if notice else 0)
    if not parts and re.match(r"\s*---[ \t]*\n\s*[\w-]+:", text):
        raise ValueError("its front matter does not end. Close it with a line of ---.")
    front, body = (parts[1], parts[2].strip()) if parts else ("", text.strip())
    fields = _fields(front.replace("\N{NO-BREAK SPACE}", " "))  # as pasted from a web page
    name, hidden = (_value(fields.get(key, "")) for key in ("name", "disable-model-invocation"))
    description, when = (
        _value(fields.get(key, ""), is_prose=True) for key in ("description", "when-to-use")
    )
    description = f"{description or _opening(body)} {when}".strip()
    if not description:
        raise ValueError("it has neither a description nor instructions.")
    description = visible(shorten(description, MAX_DESCRIPTION_CHARACTERS))
    return name, description, body, hidden.lower() not in ("true", "yes", "on", "1")


def _fields(front: str) -> dict[str, str]:
    """The source of each field. Each is read by itself, so that no other's mistake can spoil it."""
    indent = re.match(r"\n*([ \t]*)", front)
    front = re.sub(f"(?m)^{indent[1]}", "", front) if indent and indent[1] else front
    pieces = _FIELD.split(front)
    keys = (key.lower().replace("_", "-") for key in pieces[1::2])
    return dict(zip(keys, pieces[2::2], strict=True))


def _value(source: str, is_prose: bool = False) -> str:
    """A field's text on one line. It stays as typed where YAML would refuse it or take it apart."""
    import yaml

    text = _COMMENT.sub("", source)
    # In prose, YAML would drop whatever follows " #".
    if text.strip() and (not is_prose or text.lstrip()[0] in "\"'>|"):
        try:
            root: Any = yaml.compose(f"key: {text}", yaml.BaseLoader)
            node = root.value[0][1]
            text = node.value if isinstance(node, yaml.ScalarNode) else text
        except (yaml.YAMLError, RecursionError):
            text = re.sub(
                r"""^(?:[>|][+-]?\s|(["'])(.*)\1$)""", r"\2", text.strip(), flags=re.DOTALL
            )
    return " ".join(text.split())


def _opening(body: str) -> str:
    """The first paragraph, with any headings above it."""
    lines: list[str] = []
    for paragraph in re.split(r"\n\s*\n", body):
        lines += paragraph.splitlines()
        if not all(line.startswith("#") for line in paragraph.splitlines()):
            break
    return shorten(" ".join(" ".join(line.lstrip("#") for line in lines).split()), 500)
