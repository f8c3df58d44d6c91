"""The JSON API, as blocking functions over a `Peer`. It has no logic of its own."""
