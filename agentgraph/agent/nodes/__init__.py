"""The nodes of an agent, each in a file of its name."""
