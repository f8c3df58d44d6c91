"""How a browser comes to act for a token or a person."""
