"""How replicas stand: for status, health and metrics."""
