"""The way of a proposal into the log.

`draft` checks and hashes it, outside the writer. Inside, `commit` finds its parents, `derive`
completes it, `constraints` may reject it, admission judges it, and `indexing` files it.
"""
