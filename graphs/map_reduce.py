"""Put a question to each text file in a folder, then merge the notes into one answer."""

import json
import os
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal

from pydantic import Field

from agentgraph import END, Context, Graph, State, node
from agentgraph.agent import ask_model
from agentgraph.models import AutoModel, Model

# Two of the examples, so that a run without input sends nothing of the user's to a model.
DEFAULT_INPUT = json.dumps(
    {
        "question": "What does the code do?",
        "folder": str(Path(__file__).parent),
        "pattern": "re*.py",
    }
)
MOST_BYTES = 20_000
NOTES_PER_MERGE = 8
AT_ONCE = 4
PRIVATE_NAMES = (".*", "*.env", "*.env.*", "*.key", "*.pem", "id_*sa", "id_ed25519")


def find_files(folder: str, pattern: str, most: int) -> list[str]:
    """The files at any depth whose names match, without entering hidden or linked folders."""
    if not Path(folder).is_dir():
        raise NotADirectoryError(f"{folder} is not a folder.")
    found: list[str] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _is_private(name)]
        wanted = (name for name in names if fnmatch(name, pattern) and not _is_private(name))
        found += (Path(parent, name).relative_to(folder).as_posix() for name in wanted)
        if len(found) > most:
            raise ValueError(f"Over {most} files match. Narrow the pattern, or raise max_files.")
    return sorted(found)


def read_text(folder: str, name: str) -> str:
    """A file's text, or OSError. It trusts no listing, since a run may go on days after that."""
    path = Path(folder).resolve() / name
    if Path(name).anchor or any(map(_is_private, Path(name).parts)):  # ".." counts as hidden
        raise OSError("private, or outside the folder")
    # A link, hard or soft, may be another name for any file, and reading a pipe would never end.
    if Path(os.path.realpath(path)) != path or not path.is_file() or path.stat().st_nlink > 1:
        raise OSError("not a plain file")
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise OSError(f"over {MOST_BYTES} bytes")
    text = data.decode("utf-8-sig", errors="replace")
    if "\0" in text or "\N{REPLACEMENT CHARACTER}" in text or not text.strip():
        raise OSError("no UTF-8 text")
    return text


def _is_private(name: str) -> bool:
    # A name that is not printable may not be text at all, which no state can hold.
    return not name.isprintable() or any(fnmatch(name.lower(), p) for p in PRIVATE_NAMES)


class Reading(State):
    question: str
    folder: str
    name: str
    note: str = ""
    skipped: str | None = None


async def take_note(reading: Reading, ctx: Context[Model]) -> Literal["noted", "skipped"]:
    try:
        text = await ctx.effect("read", read_text, reading.folder, reading.name, read_only=True)
    except OSError as error:
        reading.skipped = str(error)
        return "skipped"
    prompt = f"File {reading.name}:\n{text}\n\nAnswer in one sentence: {reading.question}"
    reading.note = await ask_model(ctx, "note", ctx.deps, prompt)
    return "noted"


reader = Graph(Reading, {take_note: {"noted": END, "skipped": END}}, deps=Model, name="reader")


class Survey(State):
    question: str = Field(min_length=1)
    folder: str = "."  # with a default, so a model that has this graph as a tool cannot set it
    pattern: str = "*"
    max_files: int = Field(default=50, ge=1, le=1000)
    notes: list[str] = []
    skipped: dict[str, str] = {}
    answer: str | None = None


@node(calls=[reader])
async def map_files(survey: Survey, ctx: Context[Model]) -> Literal["notes", "nothing"]:
    names = await ctx.effect(
        "find", find_files, survey.folder, survey.pattern, survey.max_files, read_only=True
    )
    todo = (Reading(question=survey.question, folder=survey.folder, name=name) for name in names)
    done = await ctx.gather(*(ctx.call(r.name, reader, r) for r in todo), limit=AT_ONCE)
    survey.notes = [f"{r.name}: {r.note}" for r in done if not r.skipped]
    survey.skipped = {r.name: r.skipped for r in done if r.skipped}
    return "notes" if survey.notes else "nothing"


async def reduce_notes(survey: Survey, ctx: Context[Model]) -> Literal["more", "done"]:
    """Merge the notes a few at a time, so that no prompt grows with the folder."""

    async def merge(start: int) -> str:
        notes = "\n".join(survey.notes[start : start + NOTES_PER_MERGE])
        prompt = f"Notes:\n{notes}\n\nCombine the notes into one brief answer: {survey.question}"
        return await ask_model(ctx, f"merge {start}", ctx.deps, prompt)

    starts = range(0, len(survey.notes), NOTES_PER_MERGE)
    merged = await ctx.gather(*map(merge, starts), limit=AT_ONCE)
    if len(merged) > 1:
        survey.notes = merged
        return "more"
    survey.answer = merged[0]
    return "done"


graph = Graph(
    Survey,
    {
        map_files: {"notes": reduce_notes, "nothing": END},
        reduce_notes: {"more": reduce_notes, "done": END},
    },
    deps=Model,
    name="map_reduce",
).bind(AutoModel())
