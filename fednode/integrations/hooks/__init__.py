"""Coding agents' hooks.

A host starts one process for each event. So all but `setup` loads only the standard library, and
little of that.
"""
