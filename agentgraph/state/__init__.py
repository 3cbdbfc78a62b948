"""Typed state: private drafts of it, and the patches between one step and the next."""
