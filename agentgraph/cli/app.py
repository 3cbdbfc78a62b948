"""The table of commands."""

from collections.abc import Callable

import typer

from agentgraph.cli import (
    answering,
    chat,
    check,
    continuing,
    diff,
    draw,
    export,
    housekeeping,
    listing,
    replay,
    run,
    serve,
    ui,
    waiting,
    worker,
)
from agentgraph.cli.group import Commands, common_options, spread

app = typer.Typer(
    cls=Commands,
    callback=common_options,
    help="Run graphs and agents, and work with their stored runs. Start with: agentgraph run quadratic",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "chat": chat.chat,
    "runs": listing.runs,
    "show": listing.show,
    "draw": draw.draw,
    "diff": diff.diff,
    "ui": ui.ui,
    "serve": serve.serve,
    "worker": worker.worker,
    "approve": answering.approve,
    "deny": answering.deny,
    "answer": answering.answer,
    "send": waiting.send,
    "wait": waiting.wait,
    "recover": continuing.recover,
    "fork": continuing.fork,
    "replay": replay.replay,
    "cancel": housekeeping.cancel,
    "delete": housekeeping.delete,
    "prune": housekeeping.prune,
    "check": check.check,
    "import": housekeeping.import_run,
    "export": export.export,
}
for name, command in _COMMANDS.items():
    app.command(name)(spread(command))
