"""Destroying a field's value and salt. Its commitment stays, so every proof still holds."""

# The label of a span that lost a field before it had a node for an erasure to name.
ERASED_WHILE_HELD = "erased-while-held"
