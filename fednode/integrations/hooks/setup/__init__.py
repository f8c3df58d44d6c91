"""Puts the hook into a host's settings, and takes it out again."""
