"""The one error of a running hook."""


class Blocked(Exception):
    """Its text goes to the model, or to the user."""
