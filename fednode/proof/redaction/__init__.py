"""What may be left out of a bundle, and what must stay for it to verify."""
