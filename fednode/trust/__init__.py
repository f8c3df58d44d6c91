"""The federation's manifest and its keys: whose signature counts, and for what."""
