"""One skill on disk: its `SKILL.md`, and the files beside it that a model may read."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from agentgraph.errors import GraphError
from agentgraph.support.text import shorten

MANIFEST = "SKILL.md"
MAX_MANIFEST_BYTES = 100_000
MAX_FILE_BYTES = 1_000_000
MAX_DESCRIPTION_CHARACTERS = 1024
_NAME = re.compile(r"\w[\w .:-]{0,63}")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_UNQUOTED_DESCRIPTION = re.compile(
    r"""^(description[ \t]*:)[ \t]+(?=[^\s"'>|#])""", re.IGNORECASE | re.MULTILINE
)


class SkillFolder:
    """A skill's `name`, `description` and `body`, read once, and its files, read on demand."""

    def __init__(self, manifest: Path) -> None:
        self.root = manifest.parent.resolve()
        self._manifest = manifest.name
        try:
            text = self.read(manifest.name, MAX_MANIFEST_BYTES)
            self.name, self.description, self.body = _parse(text)
        except (OSError, ValueError) as error:
            raise GraphError(f"Cannot load the skill in {manifest}: {error}") from None

    def read(self, path: str, max_bytes: int = MAX_FILE_BYTES) -> str:
        """The text of the file at `path`, which is relative to the folder."""
        file = self._inside(self.root / path)
        if file is None or Path(path).is_absolute():
            raise PermissionError(f"{path} is hidden, or leads outside the skill's folder.")
        if not file.is_file():  # nor a pipe, which would be read for ever
            raise FileNotFoundError(f"The skill has no file {path}.")
        if file.stat().st_size > max_bytes:
            raise ValueError(f"{path} is over the limit of {max_bytes:,} bytes. Split it up.")
        try:
            return file.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(
                f"{path} is not UTF-8 text. If it is text, save it as UTF-8."
            ) from None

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


def find_skills(folder: Path) -> list[SkillFolder]:
    """The skill that `folder` is, or else those directly in it."""
    if not folder.is_dir():
        raise GraphError(f"{folder} is not a folder. Give the folder that holds a {MANIFEST}.")
    manifests = _manifest_in(folder) or [
        manifest
        for child in sorted(folder.iterdir())
        if child.is_dir() and not child.name.startswith(".")
        for manifest in _manifest_in(child)
    ]
    if not manifests:
        raise GraphError(
            f"There is no {MANIFEST} in {folder} or in the folders directly in it. "
            "Give a skill's folder, or the folder above it."
        )
    return [SkillFolder(manifest) for manifest in manifests]


def _manifest_in(folder: Path) -> list[Path]:
    # Any letter case, so that a skill written on Windows or macOS also loads on Linux.
    return sorted(path for path in folder.iterdir() if path.name.lower() == MANIFEST.lower())[:1]


def _parse(text: str) -> tuple[str, str, str]:
    if not (parts := _FRONT_MATTER.match(text)):
        raise ValueError("it must begin with a name and a description between two lines of ---.")
    fields = _fields(parts[1].replace("\N{NO-BREAK SPACE}", " "))  # as pasted from a web page
    name, description = (_one_line(fields, key) for key in ("name", "description"))
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{shorten(name, 80)!r} is no name. Use up to 64 letters, digits and hyphens."
        )
    if len(description) > MAX_DESCRIPTION_CHARACTERS:
        raise ValueError(
            f"its description has {len(description)} characters, and the limit is "
            f"{MAX_DESCRIPTION_CHARACTERS}. Move the rest below the front matter."
        )
    return name, description, parts[2].strip()


def _fields(front_matter: str) -> list[tuple[str, object]]:
    """Each key in lower case, with its value. Values stay as typed: `name: 2048` is text."""
    import yaml

    # A description is prose, in which YAML would refuse ": " and drop whatever follows " #".
    source = _UNQUOTED_DESCRIPTION.sub("\\1 >-\n ", front_matter)
    try:
        root = yaml.compose(source, yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "context_mark", None) or getattr(error, "problem_mark", None)
        near = (
            f" near {shorten(source[mark.index - mark.column :].splitlines()[0], 80)!r}"
            if mark and mark.index < len(source)
            else ""
        )
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise ValueError(
            f"its front matter is not YAML{near}: {problem}. "
            'Write each field as key: "value", and indent with spaces.'
        ) from None
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    return [(str(key.value).lower(), value.value) for key, value in pairs]


def _one_line(fields: list[tuple[str, object]], key: str) -> str:
    match [value for name, value in fields if name == key]:
        case [str(value)] if value.strip():
            return " ".join(value.split())
        case [_, _, *_]:
            raise ValueError(f"its front matter has more than one {key}. Keep one.")
    raise ValueError(f"its front matter needs a line such as `{key}: some-text`.")
