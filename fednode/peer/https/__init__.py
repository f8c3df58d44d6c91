"""The certificates that name a host, for clients that check it: HTTPS and OTLP."""
