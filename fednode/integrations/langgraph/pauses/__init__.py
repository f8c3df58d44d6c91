"""Interrupts: approvals, questions, and what is kept meanwhile."""
