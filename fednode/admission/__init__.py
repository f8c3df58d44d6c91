"""Admission: the built-in rules, policies, and the engines that evaluate their predicates."""
