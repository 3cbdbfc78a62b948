"""The example graphs and agents. `agentgraph run NAME` runs the module of that name."""
