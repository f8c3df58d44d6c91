"""Moving calls between processes. Nothing here knows what a call means."""
