"""Receiving OpenTelemetry spans."""
