"""A peer's directory and configuration, and the tasks that `fednode serve` runs."""
