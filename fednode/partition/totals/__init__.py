"""Totals beyond the commit path: who may read a sum, and what an operator does to one."""
