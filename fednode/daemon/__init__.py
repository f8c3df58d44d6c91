"""The process that serves a peer."""
