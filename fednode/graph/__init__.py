"""Refs, lineages, headers, field commitments and envelopes. Pure."""
