"""Giving a replica the partition's state, from a snapshot that f+1 of the others attest."""
