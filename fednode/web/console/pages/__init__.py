"""Each module draws one part of the console, through nothing but its visitor's `Peer`."""
