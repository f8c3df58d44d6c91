"""Renderings of a verified bundle, for people. None of them proves anything itself."""
