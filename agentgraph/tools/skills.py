"""Skills: instructions in folders, which a model loads when a task calls for them."""

from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from agentgraph.errors import GraphError
from agentgraph.tools.skill_folder import SkillFolder, find_skills
from agentgraph.tools.tool import Tool

PAGE_CHARACTERS = 16_000
MAX_LISTED_FILES = 100
_INTRODUCTION = (
    "You have skills: instructions for particular tasks. When a task fits one of these, "
    "first call load_skill with its name, then follow what it says."
)


class Skills:
    """The skills in `folders`. Each is a folder with a `SKILL.md`, or holds such folders.

    Attributes:
        prompt: Each skill's name and description, for the system prompt.
        tools: `load_skill` and `read_skill_file`, which are read-only and need no approval.
    """

    def __init__(self, *folders: str | PathLike[str]) -> None:
        if not folders:
            raise GraphError('Skills needs at least one folder, as in Skills("skills").')
        self._skills: dict[str, SkillFolder] = {}
        for folder in folders:
            for skill in find_skills(Path(folder).expanduser()):
                first = self._skills.setdefault(skill.name.casefold(), skill)
                if first.root != skill.root:
                    raise GraphError(
                        f"The skills in {first.root} and {skill.root} both have the name "
                        f"{skill.name!r}. Rename one."
                    )
        entries = (f"- {skill.name}: {skill.description}" for skill in self._skills.values())
        self.prompt = "\n".join([_INTRODUCTION, *entries])
        self.tools: tuple[Tool[..., Any], ...] = (
            Tool(self._load, name="load_skill", read_only=True),
            Tool(self._read, name="read_skill_file", read_only=True),
        )

    def __repr__(self) -> str:
        return f"<Skills {self._names()}>"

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
        return ", ".join(skill.name for skill in self._skills.values())
