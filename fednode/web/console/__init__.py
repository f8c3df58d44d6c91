"""The web console, for the people who approve and watch."""
