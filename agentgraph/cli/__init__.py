"""The `agentgraph` command.

Commands import the agent, the models and the pictures only as they need them, to keep `--help` fast.
"""

from agentgraph.cli.app import app


def main() -> None:
    """Run the command line, and exit with its code."""
    app(prog_name="agentgraph")
