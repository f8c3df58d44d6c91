"""Talking to a peer: commits, queries, and an operator's and an auditor's calls."""
