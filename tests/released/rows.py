"""Compares a row of today with the one that an earlier release gave."""


def as_recorded(value, recorded):
    """Later releases may add keys to a row."""
    if isinstance(value, dict) and isinstance(recorded, dict):
        return {
            key: value[key] if key == "fields" else as_recorded(value[key], recorded[key])
            for key in recorded
        }
    return value
