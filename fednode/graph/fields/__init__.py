"""The values in a node's fields: how they are encoded, typed and searched."""
