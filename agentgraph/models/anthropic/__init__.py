"""Claude, on the Messages API."""
