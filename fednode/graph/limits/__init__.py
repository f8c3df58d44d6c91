"""Bounds on the memory and the time that another party's input may cost."""
