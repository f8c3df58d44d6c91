"""Answers in which honest replicas may differ, since each hears from other members itself.

Invariant: each has a rule by which no single replica is believed, and that f liars cannot block.
"""
