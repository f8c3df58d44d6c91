"""The way of a proposal into the log."""
