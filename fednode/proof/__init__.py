"""The bundle format and the offline verifier."""
