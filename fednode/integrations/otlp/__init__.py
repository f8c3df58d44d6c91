"""OpenTelemetry spans as observed nodes, from a file or from an exporter."""
