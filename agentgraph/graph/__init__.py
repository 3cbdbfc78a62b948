"""Tables, nodes and the checks that prove a graph sound. Nothing here runs a node."""
