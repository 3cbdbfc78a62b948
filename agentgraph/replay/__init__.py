"""Running today's code on a recorded run."""
