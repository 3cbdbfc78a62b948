"""Skills: instructions in folders, which a model loads when a task calls for them."""

from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from agentgraph.errors import GraphError
from agentgraph.tools.skill_folder import SkillFolder, find_manifests, warn
from agentgraph.tools.tool import Tool

LOAD_SKILL = "load_skill"
PAGE_CHARACTERS = 16_000
MAX_LISTED_FILES = 100
_INTRODUCTION = (
    "You have skills: instructions for particular tasks. When a task fits one of these, "
    "first call load_skill with its name, then follow what it says."
)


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
        self._skills: dict[str, SkillFolder] = {}
        problems, seen = [], set[Path]()
        for manifest in (
            m for folder in folders for m in find_manifests(Path(folder).expanduser())
        ):
            if (root := manifest.parent.resolve()) not in seen:
                seen.add(root)
                try:
                    self._add(SkillFolder(manifest))
                except (OSError, ValueError, RuntimeError) as error:  # the last for a loop of links
                    problems.append(f"Cannot load the skill in {manifest}: {error}")
        if not self._skills:
            raise GraphError("\n".join(problems))
        for problem in problems:
            warn(problem)
        entries = (f"- {skill.name}: {skill.description}" for skill in self._listed())
        self.prompt = "\n".join([_INTRODUCTION, *entries])
        self.tools: tuple[Tool[..., Any], ...] = (
            Tool(self._load, name=LOAD_SKILL, read_only=True),
            Tool(self._read, name="read_skill_file", read_only=True),
        )

    def __repr__(self) -> str:
        return f"<Skills {self._names()}>"

    def _add(self, skill: SkillFolder) -> None:
        # A skill that was copied from another often keeps its name, in a folder of its own.
        name = skill.name
        for candidate in (name, skill.folder_name):
            if self._skills.setdefault(candidate.casefold(), skill) is skill:
                skill.name = candidate
                return
        first = self._skills[name.casefold()]
        raise ValueError(f"the one in {first.root} has the name {name!r} too. Rename one.")

    def _listed(self) -> list[SkillFolder]:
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

    def _find(self, name: str) -> SkillFolder:
        if skill := self._skills.get(name.casefold()):
            return skill
        raise LookupError(f"There is no skill {name!r}. Use one of these: {self._names()}.")

    def _names(self) -> str:
        return ", ".join(skill.name for skill in self._listed())
