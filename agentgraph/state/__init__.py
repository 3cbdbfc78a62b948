"""Typed state: private drafts of it, how they are committed, and how values are stored as JSON."""
