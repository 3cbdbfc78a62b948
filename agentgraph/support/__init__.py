"""Helpers that every layer needs: text, secrets, threads, retries and optional packages."""
