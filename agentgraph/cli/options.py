"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

DEFAULT_STORE = ".agentgraph/runs.db"
_TARGET_FORMS = "a bundled name, file.py, file.py:name or module:name"

TargetArgument = Annotated[
    str, Argument(metavar="TARGET", help=f"The graph or agent: {_TARGET_FORMS}.")
]
RunArgument = Annotated[
    str, Argument(metavar="RUN", help="A run's id, the start of it, or 'last'.")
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
        envvar="AGENTGRAPH_STORE",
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
        help="openai:NAME, openai-responses:NAME, ollama:NAME, local, local:ID, "
        "or 'code' for the one that the agent names.",
    ),
]
DrawOption = Annotated[
    Path | None,
    Option(
        "--draw", metavar="FILE", help="Where the run's picture goes; the suffix is its format."
    ),
]
MaxStepsOption = Annotated[
    int | None, Option(min=1, metavar="N", help="The most steps that a graph's run may take.")
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]
