"""How much a peer tells of where a tool's steps had secrets. A client hides what is in doubt."""

# Of one tool's steps.
MOST_STEPS = 64
