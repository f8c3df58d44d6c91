"""A step that waits for a person: what it would do, where it stands, and their answer."""
