"""The rules that apply with or without a policy. The verifier runs them again.

To add one, write a function that takes a `Case` and yields `builtin(name, reason)` for each
failure. Call it from `decide._builtin_failures`, and from `PartialReplay._judge_built_in` for
bundles that lack an input. A check that needs what no bundle shows, such as the caller's token,
belongs in `partition/commit/constraints.py`.
"""
