"""Rules that run in another process."""
