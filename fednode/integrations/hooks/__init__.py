"""Coding agents' hooks.

A host starts one process for each event. So all but `installing` and `json_text` load only the
standard library, and little of that.
"""
