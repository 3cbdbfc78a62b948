"""The table of commands."""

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
    ui,
    worker,
)
from agentgraph.cli.errors import Commands, common_options

app = typer.Typer(
    cls=Commands,
    callback=common_options,
    help="Run graphs and agents, and work with their stored runs. Start with: agentgraph run quadratic",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.command("run")(run.run)
app.command("chat")(chat.chat)
app.command("runs")(listing.runs)
app.command("show")(listing.show)
app.command("draw")(draw.draw)
app.command("diff")(diff.diff)
app.command("ui")(ui.ui)
app.command("worker")(worker.worker)
app.command("approve")(answering.approve)
app.command("deny")(answering.deny)
app.command("answer")(answering.answer)
app.command("recover")(continuing.recover)
app.command("fork")(continuing.fork)
app.command("replay")(replay.replay)
app.command("cancel")(housekeeping.cancel)
app.command("delete")(housekeeping.delete)
app.command("check")(check.check)
app.command("import")(housekeeping.import_run)
app.command("export")(export.export)
