"""Bodies and published files that lie outside the database."""
