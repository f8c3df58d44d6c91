"""The explanation of one decision."""
