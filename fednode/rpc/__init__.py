"""gRPC services and clients, TLS and tokens. Only `client` and `server` load gRPC."""
