"""The public `Graph`, `Run` and `Store`, which join the layers below."""
