"""What a served peer may do beside its two ports."""
