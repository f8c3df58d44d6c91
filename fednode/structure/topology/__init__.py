"""Topologies: which step may follow which."""
