"""`python -m agentgraph`, the same as the `agentgraph` command."""

from agentgraph.cli import main

if __name__ == "__main__":
    main()
