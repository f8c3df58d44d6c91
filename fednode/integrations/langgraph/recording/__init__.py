"""How a graph's work becomes steps: their parents, fields and attempts."""
