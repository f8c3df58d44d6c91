"""Generated from proto/fednode/v1 by `make proto`."""
