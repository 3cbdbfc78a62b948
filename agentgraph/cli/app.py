"""The table of commands."""

import typer

from agentgraph.cli import export, run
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
app.command("export")(export.export)
