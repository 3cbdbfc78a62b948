"""Checking and showing a server's address."""

from agentgraph.models.hosted.endpoint import address, check_url

__all__ = ["address", "check_url"]
