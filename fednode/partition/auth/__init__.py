"""Who is asking, and with what right."""
