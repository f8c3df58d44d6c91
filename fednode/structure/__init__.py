"""Declared structure: topologies and plans. Pure."""
