"""What all models behind an HTTP API share: keys, connections, retries, errors and limits."""
