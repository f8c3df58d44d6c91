"""What `fednode serve` answers over HTTPS."""
