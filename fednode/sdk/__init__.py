"""Runs, steps and delegations: what an agent's author touches."""
