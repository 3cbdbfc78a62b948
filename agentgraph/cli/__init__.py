"""The `agentgraph` command. A command imports agents, servers and SDKs only if it needs them."""

from agentgraph.cli.app import app


def main() -> None:
    """Run the command line, and exit with its code."""
    app(prog_name="agentgraph")
