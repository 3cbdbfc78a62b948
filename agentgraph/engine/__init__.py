"""The step loop, `Context` and retries: the only code that runs nodes."""
