"""Text, secrets and optional packages: what every layer needs."""
