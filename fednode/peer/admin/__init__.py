"""What an operator does to a peer's directory."""
