"""Carrying out ordered packets, so that every honest replica has the same state."""
