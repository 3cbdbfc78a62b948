"""The web interface over a store: runs, the viewer, and an inbox of open questions."""
