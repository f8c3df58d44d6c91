"""Recomputing all that a store holds from its headers and bodies."""
