"""Frameworks and formats that users already have. Each framework is an extra."""
