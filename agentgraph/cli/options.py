"""The arguments and options that commands share, and reading them as text, JSON or a store."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, NoReturn

from typer import Argument, Option

from agentgraph import Store, open_store
from agentgraph.cli.output import UsageError, reserve_stdout
from agentgraph.stores.base import RunInfo
from agentgraph.support.secrets import without_password
from agentgraph.view import check_suffix

DEFAULT_STORE = ".agentgraph/runs.db"
STORE_VARIABLE = "AGENTGRAPH_STORE"


def checked_picture(path: Path | None) -> Path | None:
    """Refuse a path that no picture could be saved to, before a run is spent on it."""
    if path is None:
        return None
    check_suffix(path := path.expanduser())
    nearest = next(place for place in (path, *path.parents) if place.exists())
    fits = nearest.is_file() if nearest == path else nearest.is_dir()
    if not (fits and os.access(nearest, os.W_OK)):
        raise UsageError(
            f"Cannot draw {path}, because of {nearest}. Choose a path that you may write."
        )
    return path


TargetArgument = Annotated[
    str,
    Argument(
        metavar="TARGET",
        help="The graph or agent: a bundled name, file.py, file.py:name or module:name.",
    ),
]
RunArgument = Annotated[
    str, Argument(metavar="RUN", help="A run's id, the start of it, its key, or 'last'.")
]
TargetOption = Annotated[
    str | None,
    Option("--target", metavar="TARGET", help="The code to use, if not what the run began with."),
]
StoreOption = Annotated[
    str,
    Option(
        "--store",
        metavar="STORE",
        envvar=STORE_VARIABLE,
        help="Where runs are kept: a file, or a postgresql:// URL.",
    ),
]
TemporalOption = Annotated[
    str | None,
    Option(
        "--temporal",
        metavar="ADDRESS",
        help="Leave the run to workers, through Temporal's HOST:PORT.",
    ),
]
ModelOption = Annotated[
    str | None,
    Option(
        "--model",
        metavar="MODEL",
        help="anthropic:NAME, gemini:NAME, openai:NAME, openai-responses:NAME, ollama:NAME, local, "
        "local:ID, auto, or 'code' for the one that the agent names.",
    ),
]
MCPOption = Annotated[
    str | None,
    Option(
        "--mcp", metavar="FILE", help="Give the agent the tools of the MCP servers in this config."
    ),
]
DrawOption = Annotated[
    Path | None,
    Option(
        "--draw",
        metavar="FILE",
        callback=checked_picture,
        help="Where the picture goes; the suffix is its format.",
    ),
]
TagsOption = Annotated[
    list[str] | None, Option("--tag", metavar="NAME=VALUE", help="A tag of the run. Repeatable.")
]
MaxStepsOption = Annotated[
    int | None, Option(min=1, metavar="N", help="The most steps that a graph's run may take.")
]


def _prepare_for_json(wanted: bool) -> bool:
    if wanted:
        reserve_stdout()
    return wanted


JsonOption = Annotated[
    bool,
    Option("--json", callback=_prepare_for_json, help="Print JSON, and nothing else, on stdout."),
]
ThreadOption = Annotated[
    str | None, Option("--thread", metavar="ID", help="An agent's conversation in the store.")
]


def read_text(argument: str) -> str:
    """The argument itself; or the file that `@file` names; or for `-`, standard input.

    `@@` at the start stands for a plain `@`.
    """
    if argument.startswith("@@"):
        return argument[1:]
    if argument != "-" and not argument.startswith("@"):
        return argument
    source = "Standard input" if argument == "-" else argument[1:]
    try:
        data = (
            sys.stdin.buffer.read() if argument == "-" else Path(source).expanduser().read_bytes()
        )
        return data.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except OSError as error:
        raise UsageError(
            f"{source} cannot be read: {error.strerror}. For text that starts with @, write @@."
        ) from None
    except UnicodeDecodeError:
        raise UsageError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None


def parse_json(text: str) -> Any:
    """The value in `text`. `ValueError` if that is not JSON, or could be read in two ways."""
    return json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_refuse_constant)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def read_tags(given: list[str] | None) -> dict[str, str] | None:
    """The tags in `--tag NAME=VALUE` options, if there are any."""
    if bad := [text for text in given or () if not all(text.partition("="))]:
        raise UsageError(f"--tag takes NAME=VALUE, not {bad[0]!r}.")
    return dict(text.split("=", 1) for text in given) if given else None


def read_duration(text: str) -> timedelta:
    """A length of time such as `30d`."""
    units = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
    if not (match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) *([smhdw])", text.strip().lower())):
        raise UsageError(
            f"{text!r} is no length of time. Give a number and s, m, h, d or w, as in 30d."
        )
    return timedelta(**{units[match[2]]: float(match[1])})


def _is_missing(location: str) -> bool:
    """Whether opening `location` would make a new store on disk."""
    path = Path(location).expanduser()
    is_path = location != ":memory:" and "://" not in location
    return is_path and (not path.exists() or (path.is_file() and not path.stat().st_size))


def existing_store(location: str) -> Store:
    """The store at `location`, for a command that has no use for an empty one."""
    if _is_missing(location):
        raise UsageError(
            f"There is no store at {location}. Start a run here, or name a store with --store."
        )
    return open_store(location)


def store_or_empty(location: str) -> Store:
    """The store at `location`. The default one counts as empty until a run makes it."""
    is_unused = location == DEFAULT_STORE and _is_missing(location)
    return open_store() if is_unused else existing_store(location)


@contextmanager
def stored_run(location: str, name: str) -> Iterator[tuple[Store, RunInfo]]:
    """An existing store, and the run in it that an id, its start, a key or `last` stands for."""
    with existing_store(location) as store:
        yield store, store.find(name)


def command_line(location: str, *words: str) -> str:
    """A command to paste into a shell, for the store at `location`."""
    shown = without_password(location)
    is_implied = location == (os.environ.get(STORE_VARIABLE) or DEFAULT_STORE)
    # A URL without its password may not work, so leave it to the variable that has all of it.
    is_left_out = is_implied and (location == DEFAULT_STORE or shown != location)
    store = [] if is_left_out else ["--store", shown]
    return shlex.join(["agentgraph", *words, *store])


def require_shared(location: str) -> None:
    """Refuse a store that workers cannot share, before opening it makes a file."""
    if "://" not in location:
        raise UsageError(
            "With Temporal, workers share their runs through PostgreSQL. Add --store postgresql://USER@HOST/DATABASE."
        )


def refuse_with_workers(*options: str | None) -> None:
    """Refuse `--target`, `--model` or `--mcp` in a command that leaves its run to workers."""
    if any(options):
        raise UsageError(
            "Here the workers choose the code, the model and the tools. "
            "Leave out --target, --model and --mcp, or give them to agentgraph worker."
        )
