"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from agentgraph.cli.output import reserve_stdout
from agentgraph.cli.pictures import checked_picture

DEFAULT_STORE = ".agentgraph/runs.db"
STORE_VARIABLE = "AGENTGRAPH_STORE"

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
