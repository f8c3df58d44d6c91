"""What leaves in a bundle."""
