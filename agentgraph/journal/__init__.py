"""A run's events and the pure fold over them. No I/O."""
